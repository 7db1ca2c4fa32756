// The clicked points, with undo. They are stored in the browser, and belong to one run of one rig.
const STORAGE_KEY = "crossband.points.1";

export class PointPairs {
  pairs = []; // { visible: [x, y], thermal: [x, y] }; only the last may lack its thermal point
  #owner = {}; // { run, cameras }
  #history = [];

  constructor() {
    try {
      const { pairs, owner } = JSON.parse(localStorage.getItem(STORAGE_KEY));
      [this.pairs, this.#owner] = [pairs, owner];
    } catch {} // nothing is stored, or storage is blocked
  }

  get completePairs() {
    return this.pairs.filter((pair) => pair.thermal);
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  // Removes another run's points, and returns whether there were any. Undo restores them if
  // `cameras` is unchanged, as after a restart of the daemon.
  setOwner(run, cameras) {
    if (run === this.#owner.run && cameras === this.#owner.cameras) return false;
    const hadPoints = this.pairs.length > 0;
    if (hadPoints) this.beginEdit();
    if (cameras !== this.#owner.cameras) this.#history = [];
    [this.pairs, this.#owner] = [[], { run, cameras }];
    this.savePoints();
    return hadPoints;
  }

  beginEdit() {
    this.#history.push(structuredClone(this.pairs));
  }

  undoEdit() {
    this.pairs = this.#history.pop() ?? this.pairs;
  }

  savePoints() {
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify({ pairs: this.pairs, owner: this.#owner }));
    } catch {} // the points then last until a reload
  }

  // Sets a point and returns its pair's index, or -1. Only a visible point starts a pair, so a
  // repeated click in either image corrects the last point and cannot shift the later ones.
  placePoint(modality, xy) {
    if (modality === "visible" && this.pairs.length === this.completePairs.length)
      this.pairs.push({});
    if (this.pairs.length) this.pairs.at(-1)[modality] = xy;
    return this.pairs.length - 1;
  }
}
