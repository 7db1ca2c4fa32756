# A crossband calibration. The homography maps visible pixels to thermal pixels.
version: 1
homography:
- [0.5, 0.0, -60.25]
- [0.0, 0.5, -40.25]
- [1.0e-05, 0.0, 1.0]
visible_size: [1280, 960]
thermal_size: [520, 400]
distortion:
  homography:
  - [0.5, 0.0, -60.0]
  - [0.0, 0.5, -40.0]
  - [0.0, 0.0, 1.0]
  thermal:
    model: radtan
    focal: [400.0, 400.0]
    centre: [260.0, 200.0]
    coefficients: [-0.2, 0.0, 0.0, 0.0]
time_offset_ns: -40000000
quality:
  method: automatic
  residual_px: 0.5
