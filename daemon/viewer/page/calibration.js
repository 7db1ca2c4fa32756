// The calibration screen: placing pairs of points on a still frame, and previewing their fit.
import {
  ARROW_KEYS,
  MODALITIES,
  addPoints,
  createElement,
  createPath,
  findNearest,
  formatAge,
  getElement,
  requestJson,
  setText,
  subtractPoints,
} from "./common.js";
import { ImageView, ZOOM_STEP } from "./image_view.js";
import { hideMagnifier, showMagnifier } from "./magnifier.js";
import { PointPairs } from "./point_pairs.js";

const MIN_PAIRS = 4;
const GRAB_RADIUS = { touch: 20, other: 9 }; // screen pixels
const MIN_KEY_STEP = 0.5; // image pixels; and at least one screen pixel

export class CalibrationScreen {
  #points = new PointPairs();
  #views = {};
  #markers = { visible: [], thermal: [] };
  #cursors = {}; // by modality: where Enter places a point
  #blendView;
  #still = null;
  #isLoading = false;
  #selectedIndex = -1;
  #outlierIndex = null;
  #file = null;
  #requestCount = 0; // a response to any but the last request is ignored

  constructor({ titles }) {
    const parent = getElement("calibration-panels");
    for (const modality of MODALITIES) {
      const view = new ImageView(parent, `pick-${modality}`, titles[modality], {
        onRender: () => this.#drawMarkers(modality),
        onHover: (xy) => (xy ? showMagnifier(view, xy) : hideMagnifier()),
        onDragStart: (xy, event) => this.#startDrag(modality, xy, event),
      });
      view.enableFocus(`${titles[modality]} image. Arrow keys aim, and Enter places a point.`);
      view.viewport.addEventListener("keydown", (event) => this.#handleKey(modality, event));
      view.viewport.addEventListener("focusout", hideMagnifier);
      // `#startDrag` sets the focus itself.
      view.viewport.addEventListener("mousedown", (event) => event.preventDefault());
      this.#views[modality] = view;
    }
    this.#blendView = new ImageView(parent, "pick-blend", "Blend under these points");
    getElement("new-frame").onclick = () => this.#loadStill();
    getElement("calibration-zoom-in").onclick = () => this.#zoomViews(ZOOM_STEP);
    getElement("calibration-zoom-out").onclick = () => this.#zoomViews(1 / ZOOM_STEP);
    getElement("delete").onclick = () =>
      this.#editPoints((pairs) => pairs.splice(this.#selectedIndex, 1));
    getElement("clear").onclick = () => this.#editPoints((pairs) => pairs.splice(0));
    getElement("undo").onclick = () => this.#undoEdit();
    getElement("download").onclick = () => this.#downloadFile();
  }

  openScreen() {
    this.#still = null; // the next update loads a fresh one
    this.#views.visible.viewport.focus();
  }

  async applyUpdate(update) {
    if (update.run_id !== undefined && update.run_id !== this.#still?.run_id) this.#still = null;
    const age =
      update.snapshot_id === this.#still?.id && update.is_stale
        ? `, ${formatAge(update.age_seconds)} old`
        : "";
    for (const view of Object.values(this.#views)) view.showAge(`still frame${age}`);
    if (this.#still) return;
    if (update.snapshot_id) return this.#loadStill();
    for (const view of Object.values(this.#views)) view.showPlaceholder(update.placeholder ?? "");
    this.#fitPoints();
  }

  async #loadStill() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    const still = await requestJson("still");
    this.#isLoading = false;
    if (still.error) return showPrompt(still.error, true);
    const isRepeat = still.id === this.#still?.id;
    this.#still = still;
    const hadPoints = this.#points.setOwner(still.run_id, JSON.stringify([still.rig, still.sizes]));
    await Promise.all(
      MODALITIES.map((name) => this.#views[name].showImage(still.images[name], still.sizes[name])),
    );
    await this.#fitPoints();
    if (isRepeat) showPrompt("There is no newer frame: no pairs are arriving.", true);
    if (hadPoints) {
      const advice = this.#points.canUndo
        ? " If the cameras are the same, Undo restores them."
        : "";
      showPrompt(`The points were of another run, and are removed.${advice}`, true);
    }
  }

  #zoomViews(factor) {
    const pair = this.#points.pairs[this.#selectedIndex];
    for (const modality of MODALITIES) this.#views[modality].zoomBy(factor, pair?.[modality]);
    this.#blendView.zoomBy(factor, pair?.thermal);
  }

  #editPoints(applyEdit) {
    this.#points.beginEdit();
    applyEdit(this.#points.pairs);
    this.#fitPoints();
  }

  #undoEdit() {
    this.#points.undoEdit();
    this.#fitPoints();
  }

  // Grabs the point under the pointer, or else places one there.
  #startDrag(modality, startXy, event) {
    const [view, points] = [this.#views[modality], this.#points];
    const radius = (GRAB_RADIUS[event.pointerType] ?? GRAB_RADIUS.other) / view.scale;
    const grabbedIndex = findNearest(
      points.pairs.map((pair) => pair[modality]),
      startXy,
      radius,
    );
    const isOutside = view
      .clampToImage(startXy)
      .some((value, axis) => Math.abs(value - startXy[axis]) > 1);
    if (grabbedIndex < 0 && isOutside) return null;
    const isCorrection =
      grabbedIndex < 0 && modality === "thermal" && Boolean(points.pairs.at(-1)?.thermal);
    points.beginEdit();
    const index = grabbedIndex >= 0 ? grabbedIndex : points.placePoint(modality, startXy);
    if (index < 0) return this.#undoEdit();
    const pair = points.pairs[index];
    const grabOffset = subtractPoints(pair[modality], startXy);
    const movePoint = (xy) => {
      pair[modality] = view.clampToImage(addPoints(xy, grabOffset));
      this.#selectPoint(index);
      this.#markers[modality][index].focus({ preventScroll: true });
      showMagnifier(view, pair[modality]);
    };
    const endDrag = (isCancelled) => {
      hideMagnifier();
      if (isCancelled) this.#undoEdit();
      else
        this.#fitPoints(
          isCorrection ? `Moved point ${index + 1}; a new one starts in the visible image. ` : "",
        );
    };
    movePoint(startXy);
    return { move: movePoint, end: () => endDrag(false), cancel: () => endDrag(true) };
  }

  // The keys act on the focused marker, or else on the image's cursor.
  #handleKey(modality, event) {
    const view = this.#views[modality];
    const index = this.#markers[modality].indexOf(event.target);
    const direction = ARROW_KEYS[event.key];
    if (!view.size) return;
    if (direction) {
      const pair = this.#points.pairs[index];
      const step = Math.max(MIN_KEY_STEP, 1 / view.scale) * (event.shiftKey ? 20 : 1);
      const xy = view.clampToImage(
        addPoints(pair?.[modality] ?? this.#getCursor(modality), direction, step),
      );
      if (pair) this.#editPoints(() => (pair[modality] = xy));
      else this.#cursors[modality] = xy;
      view.revealPoint(xy);
      view.render();
      showMagnifier(view, xy);
    } else if (index >= 0 && ["Delete", "Backspace"].includes(event.key)) {
      this.#editPoints((pairs) => pairs.splice(index, 1));
      view.viewport.focus();
    } else if (index < 0 && ["Enter", " "].includes(event.key)) {
      this.#editPoints(() =>
        this.#selectPoint(this.#points.placePoint(modality, this.#getCursor(modality))),
      );
      this.#views[modality === "visible" ? "thermal" : "visible"].viewport.focus();
    } else {
      return;
    }
    event.preventDefault();
  }

  #getCursor(modality) {
    const view = this.#views[modality];
    return view.clampToImage(this.#cursors[modality] ?? view.centerXy);
  }

  #selectPoint(index) {
    this.#selectedIndex = index;
    getElement("delete").disabled = !this.#still || !this.#points.pairs[index];
    MODALITIES.forEach((modality) => this.#drawMarkers(modality));
  }

  // Marker elements are reused, so that the focused one keeps the focus.
  #drawMarkers(modality) {
    const [view, markers] = [this.#views[modality], this.#markers[modality]];
    if (!view) return;
    const points = view.size
      ? this.#points.pairs.map((pair) => pair[modality]).filter(Boolean)
      : [];
    markers.splice(points.length).forEach((marker) => marker.remove());
    points.forEach((xy, index) => {
      const marker = (markers[index] ??= this.#createMarker(modality, index));
      const [left, top] = view.toScreen(xy).map((value) => `${value}px`);
      Object.assign(marker.style, { left, top });
      marker.classList.toggle("selected", index === this.#selectedIndex);
      marker.classList.toggle("outlier", index === this.#outlierIndex);
    });
    const cursor = view.size
      ? `M${view.toScreen(this.#getCursor(modality))}m-14 0h11m6 0h11m-14-14v11m0 6v11`
      : "";
    view.overlay.replaceChildren(
      createPath("cursor highlight-outline", cursor),
      createPath("cursor highlight", cursor),
    );
  }

  #createMarker(modality, index) {
    const view = this.#views[modality];
    const marker = createElement("button", {
      className: "marker",
      ariaLabel: `${modality} point ${index + 1}`,
    });
    marker.append(createElement("span", { textContent: index + 1 }));
    marker.onfocus = () => {
      view.revealPoint(this.#points.pairs[index][modality]);
      this.#selectPoint(index);
    };
    return view.viewport.appendChild(marker);
  }

  async #fitPoints(notice = "") {
    const [points, requestNumber] = [this.#points, ++this.#requestCount];
    const pairs = this.#still ? points.completePairs : [];
    points.savePoints();
    this.#outlierIndex = null;
    this.#selectPoint(this.#selectedIndex);
    getElement("undo").disabled = !this.#still || !points.canUndo;
    getElement("clear").disabled = !this.#still || !points.pairs.length;
    getElement("download").disabled = true;
    const isPending = points.pairs.length > pairs.length;
    if (!this.#still) showPrompt("Waiting for a frame.");
    else if (isPending) showPrompt(`Now place point ${points.pairs.length} in the thermal image.`);
    else if (pairs.length < MIN_PAIRS) {
      showPrompt(
        notice ||
          `Place point ${pairs.length + 1} in the visible image. Use six or more, spread wide and at one distance.`,
      );
    }
    if (pairs.length < MIN_PAIRS)
      return this.#blendView.showPlaceholder(`Shown from ${MIN_PAIRS} points on`);
    const fit = await requestJson("calibration", {
      still_id: this.#still.id,
      visible_xy: pairs.map((pair) => pair.visible),
      thermal_xy: pairs.map((pair) => pair.thermal),
    });
    if (requestNumber === this.#requestCount) this.#showFit(fit, isPending, notice);
  }

  #showFit({ error, index, file, blend, errors_px: errors }, isPending, notice) {
    [this.#file, this.#outlierIndex] = [file, index];
    this.#selectPoint(isPending ? this.#selectedIndex : (index ?? this.#selectedIndex));
    if (error) this.#blendView.showPlaceholder("No blend until the points agree");
    else this.#blendView.showImage(blend, this.#still.sizes.thermal);
    if (isPending) return;
    getElement("download").disabled = !file;
    showPrompt(notice + (error ?? describeFit(errors)), Boolean(error));
  }

  #downloadFile() {
    const href = URL.createObjectURL(new Blob([this.#file], { type: "application/yaml" }));
    createElement("a", { href, download: "rig.yaml" }).click();
  }
}

function showPrompt(text, isWarning = false) {
  setText(getElement("prompt"), text);
  getElement("prompt").classList.toggle("warning", isWarning);
}

function describeFit(errors) {
  if (!errors) return "Any four points fit: add two more, so that a misplaced one is found.";
  const worst = Math.max(...errors);
  return (
    `${errors.length} points agree: the others predict each within ${worst.toFixed(1)} thermal px ` +
    `(point ${errors.indexOf(worst) + 1}). Check the blend.`
  );
}
