// The live screen: the images of one pair, its matches, and the selected match.
import {
  ARROW_KEYS,
  MODALITIES,
  addPoints,
  clampValue,
  createPath,
  findNearest,
  formatAge,
  getElement,
  setText,
  subtractPoints,
} from "./common.js";
import { ImageView, ZOOM_STEP } from "./image_view.js";

const SELECTION_RADIUS = 28; // screen pixels
const HINT = "Point at a match, tap it, or use Tab and the arrow keys.";

export class LiveScreen {
  snapshot = null;
  isPaused = false;
  #views = {};
  #layout;
  #runId = "";
  #shownTime = 0; // performance.now() at which the snapshot had age 0
  #showsLines = false;
  #hover = null; // { modality, xy }
  #selection = null; // { modality, xy, trackId }, which is followed from pair to pair
  #isDrawPending = false;

  constructor(layout) {
    this.#layout = layout;
    for (const [name, title] of Object.entries(layout.titles)) {
      const handlers = MODALITIES.includes(name) ? this.#createHandlers(name) : {};
      this.#views[name] = new ImageView(getElement("live-panels"), name, title, handlers);
    }
    for (const modality of MODALITIES) {
      const view = this.#views[modality];
      view.enableFocus(`${layout.titles[modality]} image. Arrow keys select a match.`);
      view.viewport.addEventListener("keydown", (event) => this.#handleKey(modality, event));
      view.viewport.addEventListener("focus", () => {
        const needsSelection =
          view.size && !this.#selection && view.viewport.matches(":focus-visible");
        if (needsSelection) this.#selectNearest(modality, view.centerXy, Infinity);
      });
    }
    getElement("pause").onclick = () => this.#setPaused(!this.isPaused);
    getElement("lines").onclick = ({ target }) => {
      target.ariaPressed = this.#showsLines = !this.#showsLines;
      this.#requestDraw();
    };
    getElement("live-zoom-in").onclick = () => this.#zoomViews(ZOOM_STEP);
    getElement("live-zoom-out").onclick = () => this.#zoomViews(1 / ZOOM_STEP);
  }

  async applyUpdate(update) {
    if (update.run_id !== undefined && update.run_id !== this.#runId) {
      [this.#runId, this.snapshot, this.#selection] = [update.run_id, null, null];
      this.#setPaused(false);
    }
    if (update.snapshot && !this.isPaused) {
      this.snapshot = update.snapshot;
      this.#shownTime = performance.now() - 1000 * update.age_seconds;
      await Promise.all(Object.keys(this.#views).map((name) => this.#showPanel(name)));
      this.#followSelection();
    }
    const age = formatAge((performance.now() - this.#shownTime) / 1000);
    const label = this.isPaused ? `paused, ${age} old` : update.is_stale ? `${age} old` : "";
    for (const view of Object.values(this.#views)) {
      if (!this.snapshot) view.showPlaceholder(update.placeholder ?? "");
      view.showAge(label, update.is_stale && !this.isPaused);
    }
    getElement("pause").disabled = !this.snapshot;
  }

  #showPanel(name) {
    const { images, sizes, placeholder } = this.snapshot;
    const view = this.#views[name];
    return images[name]
      ? view.showImage(images[name], sizes[name] ?? sizes.thermal)
      : view.showPlaceholder(placeholder);
  }

  #createHandlers(modality) {
    return {
      onRender: () => this.#requestDraw(),
      onTap: (xy) => this.#selectNearest(modality, xy, SELECTION_RADIUS),
      onHover: (xy) => {
        this.#hover = xy && { modality, xy };
        this.#revealMatch(this.#findMatch(this.#hover), modality);
        this.#requestDraw();
      },
    };
  }

  #setPaused(isPaused) {
    getElement("pause").ariaPressed = this.isPaused = isPaused;
  }

  #zoomViews(factor) {
    const index = this.#findMatch(this.#selection);
    for (const [name, view] of Object.entries(this.#views)) {
      view.zoomBy(factor, this.snapshot?.matches[name === "visible" ? name : "thermal"][index]);
    }
  }

  // Returns the index of the match with the target's track, else of the nearest one, else -1.
  #findMatch(target, radius = SELECTION_RADIUS) {
    const view = this.#views[target?.modality];
    if (!this.snapshot || !view?.size) return -1;
    const { matches } = this.snapshot;
    const tracked = matches.track_id?.indexOf(target.trackId) ?? -1;
    return tracked >= 0
      ? tracked
      : findNearest(matches[target.modality], target.xy, radius / view.scale);
  }

  #selectIndex(modality, index) {
    const matches = this.snapshot?.matches;
    this.#selection =
      index < 0
        ? null
        : { modality, xy: matches[modality][index], trackId: matches.track_id?.[index] };
    this.#requestDraw();
  }

  #selectNearest(modality, xy, radius) {
    const index = this.#findMatch({ modality, xy }, radius);
    this.#selectIndex(modality, index);
    this.#revealMatch(index);
  }

  #followSelection() {
    const index = this.#findMatch(this.#selection);
    if (index >= 0) this.#selectIndex(this.#selection.modality, index);
  }

  #revealMatch(index, exceptModality) {
    if (index < 0) return;
    for (const modality of MODALITIES) {
      if (modality !== exceptModality)
        this.#views[modality].revealPoint(this.snapshot.matches[modality][index]);
    }
  }

  // An arrow key selects the nearest match within 45 degrees of its direction.
  #handleKey(modality, event) {
    if (event.key === "Escape") this.#selectIndex(modality, -1);
    const direction = ARROW_KEYS[event.key];
    if (!direction || !this.snapshot) return;
    event.preventDefault();
    const points = this.snapshot.matches[modality];
    const origin = points[this.#findMatch(this.#selection)] ?? this.#views[modality].centerXy;
    const candidates = points.map((xy) => {
      const [x, y] = subtractPoints(xy, origin);
      return x * direction[0] + y * direction[1] > Math.hypot(x, y) * Math.SQRT1_2 ? xy : null;
    });
    const index = findNearest(candidates, origin);
    this.#hover = null;
    if (index >= 0) this.#selectNearest(modality, points[index], Infinity);
  }

  #requestDraw() {
    if (this.#isDrawPending) return;
    this.#isDrawPending = true;
    requestAnimationFrame(() => {
      this.#isDrawPending = false;
      this.#drawMatches();
    });
  }

  #drawMatches() {
    const hoverIndex = this.#findMatch(this.#hover);
    const index = hoverIndex >= 0 ? hoverIndex : this.#findMatch(this.#selection);
    const matches = this.snapshot?.matches ?? { visible: [], thermal: [], score: [] };
    setText(
      getElement("selection"),
      index >= 0 ? describeMatch(matches, index) : this.snapshot ? HINT : "",
    );
    const lines = getElement("match-lines");
    const linesBox = lines.getBoundingClientRect();
    const [starts, ends] = MODALITIES.map((modality) => {
      const view = this.#views[modality];
      const points = matches[modality].map((xy) =>
        view.isOnScreen(xy) ? view.toScreen(xy) : null,
      );
      const dots = points.map((xy) => (xy ? `M${xy}h0` : ""));
      const paths = [
        createPath("dot-outline", dots.join("")),
        ...this.#createScorePaths("dot", dots),
      ];
      if (points[index])
        paths.push(...createHighlight(`M${points[index]}m-9 0a9 9 0 1 0 18 0a9 9 0 1 0-18 0`));
      view.overlay.replaceChildren(...paths);
      const box = view.viewport.getBoundingClientRect();
      return points.map(
        (xy) => xy && addPoints(xy, [box.left - linesBox.left, box.top - linesBox.top]),
      );
    });
    const segments = starts.map((start, n) => (start && ends[n] ? `M${start}L${ends[n]}` : ""));
    lines.replaceChildren(
      ...(this.#showsLines ? this.#createScorePaths("line", segments) : []),
      ...(segments[index] ? createHighlight(segments[index]) : []),
    );
  }

  // Joins each match's path data into one path for each color of the score scale.
  #createScorePaths(className, shapes) {
    const { colors, min_score: minScore } = this.#layout;
    const bins = colors.map(() => "");
    shapes.forEach((shape, index) => {
      const fraction = (this.snapshot.matches.score[index] - minScore) / (1 - minScore);
      bins[clampValue(Math.floor(fraction * colors.length), 0, colors.length - 1)] += shape;
    });
    return bins.map((d, bin) => createPath(className, d, { stroke: `rgb(${colors[bin]})` }));
  }
}

const createHighlight = (d) => [createPath("highlight-outline", d), createPath("highlight", d)];

function describeMatch(matches, index) {
  const formatPoint = (xy) => `(${xy.map((value) => value.toFixed(1)).join(", ")})`;
  const [value, range] = [matches.thermal_value?.[index], matches.range?.[index]];
  return [
    ...MODALITIES.map((modality) => `${modality} ${formatPoint(matches[modality][index])}`),
    `score ${matches.score[index].toFixed(2)}`,
    `thermal value ${typeof value === "number" ? Number(value.toFixed(2)) : "unknown"}`,
    `range ${typeof range === "number" ? `${range.toFixed(2)} m` : "unknown"}`,
  ]
    .map((field) => field.replaceAll(" ", "\u00a0"))
    .join(", ");
}
