"""The viewer's page in headless Chromium, and a scripted daemon for it to show."""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from urllib.request import urlopen
from uuid import uuid4

import numpy as np
import zmq
from messages import MATCHES, STATUS
from processes import CROSSBAND, find_free_endpoint, find_program, start_process, wait_until
from selenium import webdriver
from synthetic_video import CameraThread

from crossband import wire
from crossband.images import encode_jpeg

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
DESKTOP, PHONE = (1280, 800), (360, 740)


class Page:
    """A browser tab. Positions are in CSS pixels from the window's corner."""

    def __init__(self, download_directory):
        options = webdriver.ChromeOptions()
        options.binary_location = find_program("chromium")
        for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(flag)
        preferences = {"download.default_directory": str(download_directory)}
        options.add_experimental_option("prefs", preferences)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        service = webdriver.ChromeService(find_program("chromedriver"))
        self.driver = webdriver.Chrome(options, service)

    def open_url(self, url, size=DESKTOP):
        self.driver.get("about:blank")
        self.driver.get_log("browser")
        is_phone = size == PHONE
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": is_phone}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
        storage = {"origin": url, "storageTypes": "local_storage"}
        self.driver.execute_cdp_cmd("Storage.clearDataForOrigin", storage)
        self.driver.get(url)

    def evaluate_all(self, selector, expression):
        """Evaluates a JavaScript expression of `element` for each element that matches."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})"
        return self.driver.execute_script(script, selector)

    def get_text(self, selector):
        return " ".join(" ".join(self.evaluate_all(selector, "element.innerText")).split())

    def wait_for_text(self, selector, expected):
        try:
            wait_until(lambda: expected in self.get_text(selector), 30)
        except AssertionError:
            raise AssertionError(f"{expected!r} is not in {self.get_text(selector)!r}") from None

    def get_boxes(self, selector):
        """Returns (N, 4) left, top, width and height of the elements that are displayed."""
        boxes = self.evaluate_all(selector, "element.getBoundingClientRect()")
        rows = [[box[key] for key in ("x", "y", "width", "height")] for box in boxes]
        return np.reshape([row for row in rows if row[2]], (-1, 4))

    def get_centers(self, selector):
        boxes = self.get_boxes(selector)
        return boxes[:, :2] + boxes[:, 2:] / 2

    def locate_pixel(self, panel, xy, size):
        (box,) = self.get_boxes(f"#{panel} img")
        return box[:2] + np.add(xy, 0.5) / size * box[2:]

    def get_focus(self):
        return self.evaluate_all(":focus", "element.id || element.ariaLabel")

    def click_button(self, element_id):
        button = self.driver.find_element("id", element_id)
        wait_until(button.is_enabled)
        button.click()

    def press_keys(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def send_mouse(self, event, position, **options):
        parameters = {"type": f"mouse{event}", "x": float(position[0]), "y": float(position[1])}
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", parameters | options)

    def drag_mouse(self, start, end=None):
        """Without `end`, a click."""
        end = start if end is None else end
        for event, position in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.send_mouse(event, position, button="left", clickCount=1)

    def send_touch(self, event, *positions):
        points = [{"x": float(x), "y": float(y), "id": n} for n, (x, y) in enumerate(positions)]
        parameters = {"type": f"touch{event}", "touchPoints": points}
        self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", parameters)

    def tap_screen(self, position):
        self.send_touch("Start", position)
        self.send_touch("End")

    def get_script_errors(self):
        return [entry for entry in self.driver.get_log("browser") if entry["source"] != "network"]

    def close(self):
        self.driver.quit()


class ScriptedDaemon(CameraThread):
    """Publishes `status`, and while `sends_pairs` one fixed pair, 5 times a second."""

    def __init__(self, rig):
        super().__init__()
        self.endpoint = find_free_endpoint()
        self._socket = zmq.Context.instance().socket(zmq.PUB)
        self._socket.bind(self.endpoint)
        self.start_run(rig)

    def start_run(self, rig, sends_pairs=True, **status_fields):
        calibration, run_id = rig.get_calibration(), uuid4().hex
        visible_xy = np.float32([[0.3, 0.3], [0.5, 0.5], [0.7, 0.52]]) * rig.visible_size
        self.sends_pairs, self.seq = False, 0
        self.matches = replace(
            MATCHES,
            run_id=run_id,
            visible_size=rig.visible_size,
            thermal_size=rig.thermal_size,
            visible_xy=visible_xy,
            thermal_xy=calibration.to_thermal(visible_xy),
            score=np.float32([0.6, 0.75, 0.9]),
            position_xyz=np.float32([[np.nan] * 3, [0, 3, 4], [0, 0, 9]]),
            calibration=calibration,
        )
        jpegs = encode_jpeg(rig.render_visible(0), 1024), encode_jpeg(rig.render_thermal(0))
        values = np.float32([1, 29315, 3]).tobytes()
        self.preview = wire.PreviewMessage(STATUS.rig, run_id, 0, *jpegs, values)
        self.status = replace(STATUS, run_id=run_id, last_seq=None, matches=0, **status_fields)
        self.sends_pairs = sends_pairs

    def tick(self, number):
        if number % 3:
            return
        messages = [self.status]
        if self.sends_pairs:
            self.seq += 1
            messages += [replace(message, seq=self.seq) for message in (self.matches, self.preview)]
        for message in messages:
            self._socket.send(wire.encode(message))

    def close(self):
        self._socket.close(0)


@contextmanager
def start_viewer(endpoint, *arguments):
    """Runs `crossband view`, and yields its page's URL."""
    command = *CROSSBAND, "view", endpoint, "--http", "127.0.0.1:0", *arguments
    with start_process(*command, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().split()[-1]
        process.terminate()
        assert process.wait(30) == 0


def wait_for_run(url, daemon):
    """A page that opens earlier shows the previous run, and then resets its selection."""

    def has_snapshot():
        with urlopen(f"{url}/update?shown=") as response:
            return (json.load(response)["snapshot_id"] or "").startswith(daemon.status.run_id)

    wait_until(has_snapshot)
