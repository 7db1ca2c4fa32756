// Prints each pair's best match, until a replay ends.
//   g++ -std=c++17 -O2 -DMSGPACK_NO_BOOST subscriber.cpp -lzmq -o subscriber
//   ./subscriber [ENDPOINT [--extras]]
#include <cstdio>
#include <numeric>

#include "crossband.hpp"

static void print_extras(const crossband::Matches& matches) {
  if (!matches.track_id.empty() && !matches.sigma_px.empty()) {
    std::printf("  first: track %lld, sigma %.2f\n", static_cast<long long>(matches.track_id[0]),
                matches.sigma_px[0]);
  }
  if (!matches.position_xyz.empty()) std::printf("  first: z %.2f\n", matches.position_xyz[0].z);
  if (matches.calibration) std::printf("  scale %.2f\n", matches.calibration->homography[0][0]);
  if (const auto& registration = matches.registration) {
    std::printf("  field %dx%d\n", registration->field.width, registration->field.height);
  }
  if (const auto& image = matches.thermal_image) {
    std::printf("  thermal %dx%d %s, byte sum %lld\n", image->width, image->height,
                image->dtype.c_str(), std::accumulate(image->data.begin(), image->data.end(), 0LL));
  }
}

static void print_best_match(const crossband::Matches& matches) {
  const auto& score = matches.score;
  std::printf("%s #%lld: %zu matches", matches.rig.c_str(), static_cast<long long>(matches.seq),
              score.size());
  if (!score.empty()) {
    const auto best = std::max_element(score.begin(), score.end()) - score.begin();
    const auto visible = matches.visible_xy[best], thermal = matches.thermal_xy[best];
    std::printf(", best (%.2f, %.2f) -> (%.2f, %.2f) at %.2f", visible.x, visible.y, thermal.x,
                thermal.y, score[best]);
  }
  std::puts("");
  std::fflush(stdout);
}

int main(int argc, char** argv) try {
  const bool with_extras = argc > 2 && argv[2] == std::string("--extras");
  crossband::Subscriber subscriber(argc > 1 ? argv[1] : "tcp://127.0.0.1:5757", std::nullopt,
                                   {with_extras, with_extras});
  while (true) {
    const auto message = subscriber.recv(std::chrono::seconds(3));
    if (!message) {
      std::fputs("waiting for the daemon\n", stderr);
    } else if (const auto* matches = std::get_if<crossband::Matches>(&*message)) {
      print_best_match(*matches);
      if (with_extras) print_extras(*matches);
    } else if (std::get<crossband::Status>(*message).ends_replay()) {
      std::printf("finished, %lld lost\n", static_cast<long long>(subscriber.lost()));
      return 0;
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
