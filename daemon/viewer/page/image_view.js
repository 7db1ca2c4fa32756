// A panel that shows one image, with zoom and pan. Image coordinates are the camera's original
// pixels, with the first pixel's center at (0, 0). Screen coordinates are CSS pixels in the viewport.
import {
  addPoints,
  clampValue,
  cloneTemplate,
  getDistance,
  setText,
  subtractPoints,
} from "./common.js";

export const ZOOM_STEP = 1.5;
const MAX_ZOOM = 24;
const TAP_RADIUS = 6;

export class ImageView {
  size = null; // null while there is no image
  zoom = 1;
  #center = [0.5, 0.5]; // as fractions of the image
  #viewportSize = [1, 1];
  #pointers = new Map();
  #gesture = null;

  // All of `handlers` are optional:
  //   onRender(), after each change of the transform; onHover(xy or null); onTap(xy);
  //   onDragStart(xy, event), which returns { move(xy), end(), cancel() } to take over from panning.
  constructor(parent, id, title, handlers = {}) {
    this.figure = Object.assign(cloneTemplate("panel"), { id });
    [this.viewport, this.image, this.overlay] = this.figure.querySelectorAll(".viewport, img, svg");
    this.figure.querySelector(".title").textContent = title;
    this.handlers = handlers;
    parent.append(this.figure);
    new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width) this.#viewportSize = [contentRect.width, contentRect.height];
      this.render();
    }).observe(this.viewport);
    this.viewport.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    this.viewport.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    this.viewport.addEventListener("pointerup", (event) => this.#handlePointerEnd(event));
    this.viewport.addEventListener("pointercancel", (event) => this.#handlePointerEnd(event));
    this.viewport.addEventListener("pointerleave", () => handlers.onHover?.(null));
    this.viewport.addEventListener("wheel", (event) => this.#handleWheel(event), {
      passive: false,
    });
    this.viewport.addEventListener("keydown", (event) => {
      const exponent = { "+": 1, "=": 1, "-": -1 }[event.key];
      if (exponent && !event.ctrlKey && !event.metaKey) this.zoomBy(ZOOM_STEP ** exponent);
    });
  }

  enableFocus(label) {
    Object.assign(this.viewport, { tabIndex: 0, role: "application", ariaLabel: label });
  }

  // Resolves once the image is decoded.
  async showImage(url, size) {
    Object.assign(this.image, { src: url, hidden: false });
    this.size = size;
    this.figure.querySelector(".placeholder").textContent = "";
    this.render();
    await this.image.decode().catch(() => {}); // a newer image cancels the decoding
  }

  showPlaceholder(text) {
    this.image.removeAttribute("src");
    [this.image.hidden, this.size, this.zoom] = [true, null, 1];
    setText(this.figure.querySelector(".placeholder"), text);
    this.render();
  }

  showAge(text, isDimmed = false) {
    setText(this.figure.querySelector(".age"), this.size ? text : "");
    this.figure.classList.toggle("stale", isDimmed);
  }

  // Screen pixels for each image pixel.
  get scale() {
    return (
      this.zoom * Math.min(...this.size.map((length, axis) => this.#viewportSize[axis] / length))
    );
  }

  get centerXy() {
    return this.toImage(this.#viewportSize.map((length) => length / 2));
  }

  toScreen(xy) {
    const scale = this.scale;
    return xy.map(
      (value, axis) =>
        (value + 0.5 - this.#center[axis] * this.size[axis]) * scale + this.#viewportSize[axis] / 2,
    );
  }

  toImage(screenXy) {
    const origin = this.toScreen([0, 0]);
    return subtractPoints(screenXy, origin).map((value) => value / this.scale);
  }

  clampToImage(xy) {
    return xy.map((value, axis) => clampValue(value, 0, this.size[axis] - 1));
  }

  isOnScreen(xy) {
    return this.toScreen(xy).every(
      (value, axis) => value >= 0 && value <= this.#viewportSize[axis],
    );
  }

  // Pans to a point that is out of view.
  revealPoint(xy) {
    if (!this.isOnScreen(xy))
      this.#placePoint(
        xy,
        this.#viewportSize.map((length) => length / 2),
      );
  }

  // Keeps the image point `anchorXy` where it is on the screen.
  zoomBy(factor, anchorXy) {
    if (!this.size) return;
    const xy = anchorXy ?? this.centerXy;
    const screenXy = this.toScreen(xy);
    this.zoom = clampValue(this.zoom * factor, 1, MAX_ZOOM);
    this.#placePoint(xy, screenXy);
  }

  render() {
    this.viewport.classList.toggle("zoomed", this.zoom > 1);
    if (this.size) {
      this.#center = this.#center.map((value, axis) => {
        const margin = Math.min(this.#viewportSize[axis] / (2 * this.scale * this.size[axis]), 0.5);
        return clampValue(value, margin, 1 - margin);
      });
      const [left, top] = this.toScreen([-0.5, -0.5]).map((value) => `${value}px`);
      const [width, height] = this.size.map((length) => `${length * this.scale}px`);
      Object.assign(this.image.style, { left, top, width, height });
    }
    this.handlers.onRender?.();
  }

  #placePoint(xy, screenXy) {
    const shift = subtractPoints(xy, this.toImage(screenXy));
    this.#center = this.#center.map((value, axis) => value + shift[axis] / this.size[axis]);
    this.render();
  }

  #getScreenXy(event) {
    const { left, top } = this.viewport.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  // Returns the pointers' midpoint, and their distance if there are two.
  #measurePointers() {
    const [first, second = first] = this.#pointers.values();
    return [addPoints(first, subtractPoints(second, first), 0.5), getDistance(first, second)];
  }

  #handlePointerDown(event) {
    if (!this.size) return;
    this.viewport.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, this.#getScreenXy(event));
    this.#gesture?.drag?.cancel(); // a second finger makes it a pinch
    const [start, distance] = this.#measurePointers();
    const xy = this.toImage(start);
    const isTap = this.#pointers.size === 1 && event.button === 0 && !event.shiftKey;
    const drag = isTap && this.handlers.onDragStart?.(xy, event);
    this.#gesture = { start, distance, xy, zoom: this.zoom, isTap, drag: drag || null };
  }

  #handlePointerMove(event) {
    if (!this.size) return;
    const gesture = this.#gesture;
    if (!gesture || !this.#pointers.has(event.pointerId)) {
      if (event.pointerType !== "touch")
        this.handlers.onHover?.(this.toImage(this.#getScreenXy(event)));
      return;
    }
    this.#pointers.set(event.pointerId, this.#getScreenXy(event));
    const [screenXy, distance] = this.#measurePointers();
    gesture.isTap &&= getDistance(screenXy, gesture.start) < TAP_RADIUS;
    if (gesture.drag) return gesture.drag.move(this.toImage(screenXy));
    if (gesture.distance)
      this.zoom = clampValue((gesture.zoom * distance) / gesture.distance, 1, MAX_ZOOM);
    this.#placePoint(gesture.xy, screenXy);
  }

  #handlePointerEnd(event) {
    const [gesture, isCancelled] = [this.#gesture, event.type === "pointercancel"];
    this.#pointers.delete(event.pointerId);
    this.#gesture = null;
    if (gesture?.drag) gesture.drag[isCancelled ? "cancel" : "end"]();
    else if (gesture?.isTap && !isCancelled) this.handlers.onTap?.(gesture.xy);
  }

  #handleWheel(event) {
    if (!this.size || (event.deltaY > 0 && this.zoom === 1)) return; // the page scrolls instead
    event.preventDefault();
    this.zoomBy(
      ZOOM_STEP ** clampValue(-event.deltaY / 100, -1, 1),
      this.toImage(this.#getScreenXy(event)),
    );
  }
}
