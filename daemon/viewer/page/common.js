// Helpers for the DOM, the server and 2-D points. Text from the daemon is never set as markup.
export const MODALITIES = ["visible", "thermal"];
export const ARROW_KEYS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
export const createElement = (tag, properties) =>
  Object.assign(document.createElement(tag), properties);

export function createPath(className, d, attributes = {}) {
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  for (const [name, value] of Object.entries({ class: className, d, ...attributes })) {
    path.setAttribute(name, value);
  }
  return path;
}

// Leaves equal text alone, so that a screen reader does not announce it again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Returns the response, or an object with `error`.
export async function requestJson(path, body) {
  try {
    return await (await fetch(path, body && { method: "POST", body: JSON.stringify(body) })).json();
  } catch {
    return { error: "no answer from crossband view" };
  }
}

export const addPoints = (a, b, gain = 1) => [a[0] + gain * b[0], a[1] + gain * b[1]];
export const subtractPoints = (a, b) => addPoints(a, b, -1);
export const getDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
export const clampValue = (value, low, high) => Math.min(Math.max(value, low), high);

// Returns the index of the point nearest to `xy` within `maxDistance`, or -1. Skips missing points.
export function findNearest(points, xy, maxDistance = Infinity) {
  const distances = points.map((point) => (point ? getDistance(point, xy) : Infinity));
  const nearest = Math.min(...distances);
  return nearest < maxDistance ? distances.indexOf(nearest) : -1;
}

export function formatAge(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}
