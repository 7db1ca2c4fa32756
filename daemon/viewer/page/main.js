// Polls the server, shows the daemon's status, and switches screens by the URL's fragment.
import { CalibrationScreen } from "./calibration.js";
import { cloneTemplate, createElement, getElement, requestJson, setText } from "./common.js";
import { LiveScreen } from "./live.js";

const layout = await requestJson("layout");
const live = new LiveScreen(layout);
const calibration = new CalibrationScreen(layout);
let lastUpdate = null;

const isCalibrating = () => location.hash === "#calibrate-by-clicking";
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function showStatus({ rig = "", state, detail, fields = {}, plots = [] }) {
  setText(getElement("rig"), rig);
  setText(getElement("state"), state.replaceAll("_", " "));
  getElement("state").classList.toggle("ok", state === "ok");
  setText(getElement("detail"), detail);
  const rows = Object.entries({
    Matches: live.snapshot?.matches.score.length ?? "-",
    ...fields,
  }).flatMap(([name, value]) => [
    createElement("dt", { textContent: name }),
    createElement("dd", { textContent: value }),
  ]);
  getElement("fields").replaceChildren(...rows);
  getElement("plots").replaceChildren(...plots.map(createPlot));
  getElement("calibrate").disabled = !live.snapshot && !lastUpdate.snapshot_id;
}

function createPlot({ title, value, range, points }) {
  const plot = cloneTemplate("plot");
  plot.querySelector("span").textContent = title;
  plot.querySelector("b").textContent = value;
  plot.querySelector("small").textContent = range;
  plot
    .querySelector("polyline")
    .setAttribute("points", points.map(([x, y]) => [x, 1 - y]).join(" "));
  return plot;
}

function showScreen() {
  [getElement("live").hidden, getElement("calibration").hidden] = [
    isCalibrating(),
    !isCalibrating(),
  ];
  if (isCalibrating()) calibration.openScreen();
  if (!lastUpdate) return;
  if (isCalibrating()) calibration.applyUpdate(lastUpdate);
  else getElement("calibrate").focus();
}

// Each request returns once there is a newer snapshot, or after half a second.
async function pollUpdates() {
  for (;;) {
    while (document.hidden) await sleep(200);
    const needsImages = !isCalibrating() && !live.isPaused;
    const response = await requestJson(
      needsImages ? `update?shown=${encodeURIComponent(live.snapshot?.id ?? "")}` : "update",
    );
    lastUpdate = response.error
      ? { state: "waiting", detail: response.error, is_stale: true }
      : response;
    await live.applyUpdate(lastUpdate); // waits for decoding, so that a slow browser requests fewer
    showStatus(lastUpdate);
    if (isCalibrating()) await calibration.applyUpdate(lastUpdate);
    if (response.error) await sleep(1000);
  }
}

getElement("min-score").textContent = layout.min_score;
getElement("color-scale").style.background =
  `linear-gradient(to right, ${layout.colors.map((color) => `rgb(${color})`)})`;
getElement("calibrate").onclick = () => (location.hash = "calibrate-by-clicking");
getElement("back").onclick = () => (location.hash = "");
addEventListener("hashchange", showScreen);
showScreen();
pollUpdates();
