// An enlarged view of one image point, offset so that a finger does not cover it.
import { clampValue, getElement } from "./common.js";

const ZOOM = 3;
const OFFSET = 110; // CSS pixels from the point to the magnifier's center
const canvas = getElement("magnifier");

export function hideMagnifier() {
  canvas.hidden = true;
}

export function showMagnifier(view, xy) {
  canvas.hidden = false;
  const [radius, center] = [canvas.offsetWidth / 2, canvas.width / 2];
  const box = view.viewport.getBoundingClientRect();
  const [x, y] = view.toScreen(xy);
  const above = box.top + y - OFFSET;
  canvas.style.left = `${clampValue(box.left + x, radius, document.documentElement.clientWidth - radius)}px`;
  canvas.style.top = `${above >= radius ? above : above + 2 * OFFSET}px`;

  const context = canvas.getContext("2d");
  const scale = (ZOOM * view.scale * center) / radius;
  const [left, top] = xy.map((value) => center - (value + 0.5) * scale);
  context.clearRect(0, 0, canvas.width, canvas.height);
  context.drawImage(view.image, left, top, ...view.size.map((length) => length * scale));
  const crosshair = new Path2D(`M${center} ${center}m-40 0h32m16 0h32m-40-40v32m0 16v32`);
  for (const [strokeStyle, lineWidth] of [
    ["#000", 6],
    ["#ffe14d", 2],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke(crosshair);
  }
}
