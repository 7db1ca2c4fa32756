// A crossband subscriber in one header: C++17, cppzmq and msgpack-cxx.
// The fields are described in docs/wire-format.md.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <msgpack.hpp>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>
#include <zmq.hpp>
#include <zmq_addon.hpp>

namespace crossband {

constexpr int kSchema = 1;
constexpr std::int64_t kMaxMessageBytes = 16 << 20;
constexpr std::int64_t kMaxImageBytes = 800'000'000;

using Matrix3 = std::array<std::array<double, 3>, 3>;

// In a camera's original pixels; the first pixel's center is (0, 0).
struct Point {
  float x, y;
};

// In the visible camera's frame and the baseline's unit; NaN if too far away to triangulate.
struct Position {
  float x, y, z;
};

// Rows from the top without padding; channels are interleaved, in BGR(A) order.
struct Image {
  int width, height, channels;
  std::string dtype;  // such as "uint8", "uint16" or "float32"
  std::vector<std::uint8_t> data;
};

struct Calibration {
  Matrix3 homography;                                         // visible to thermal
  std::optional<std::array<double, 3>> epipole, translation;  // see docs/calibration.md
  std::optional<Matrix3> rotation;
  bool has_distortion;  // if so, `homography` is only the best fit that ignores the lenses
};

struct Registration {
  Image field;  // float32: displacement x and y in thermal pixels, and confidence
  Matrix3 grid_to_thermal;
};

struct Matches {
  std::string rig, run_id, state, clock, model_id;
  std::optional<std::string> calibration_id;
  std::int64_t seq, visible_frame, thermal_frame, visible_time_ns, thermal_time_ns, latency_ns;
  std::array<int, 2> visible_size, thermal_size;  // width, height
  std::vector<Point> visible_xy, thermal_xy;
  std::vector<float> score;
  // Each is empty if the daemon does not provide it.
  std::vector<std::int64_t> track_id;
  std::vector<float> sigma_px;
  std::vector<Position> position_xyz;
  std::optional<Calibration> calibration;
  // Only on request: see `Extras`.
  std::optional<Registration> registration;
  std::optional<Image> visible_image, thermal_image;
};

struct Status {
  std::string rig, run_id, mode, state, detail;
  std::optional<std::int64_t> last_seq;
  std::optional<Matrix3> homography;  // visible to thermal

  bool ends_replay() const { return state == "finished" && mode == "replay"; }
};

using Message = std::variant<Matches, Status>;

namespace detail {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the arrays are little-endian float32");

// Null if the key is absent or nil. Unknown keys are ignored, as later releases may add some.
inline const msgpack::object* find_field(const msgpack::object& map, std::string_view key) {
  if (map.type != msgpack::type::MAP) throw std::runtime_error("not a crossband message");
  for (const auto& entry : map.via.map) {
    if (entry.key.as<std::string_view>() == key && !entry.val.is_nil()) return &entry.val;
  }
  return nullptr;
}

template <typename T>
void read_field(const msgpack::object& map, std::string_view key, T& value) {
  const auto* field = find_field(map, key);
  if (!field) throw std::runtime_error("a message lacks " + std::string(key));
  field->convert(value);
}

template <typename T>
void read_field(const msgpack::object& map, std::string_view key, std::optional<T>& value) {
  if (const auto* field = find_field(map, key)) value = field->as<T>();
}

template <typename T>
void read_field(const msgpack::object& map, std::string_view key, std::vector<T>& values) {
  const auto* field = find_field(map, key);
  if (!field) return;
  const auto bytes = field->as<msgpack::type::raw_ref>();
  if (bytes.size % sizeof(T)) throw std::runtime_error(std::string(key) + " is malformed");
  values.resize(bytes.size / sizeof(T));
  if (bytes.size) std::memcpy(values.data(), bytes.ptr, bytes.size);
}

#define CROSSBAND_READ(name) read_field(body, #name, message.name)

// `pixels` is the message part that holds the data, unless the map does.
inline Image parse_image(const msgpack::object& body, std::string_view pixels = {}) {
  Image message{0, 0, 0, "", {pixels.begin(), pixels.end()}};
  CROSSBAND_READ(width);
  CROSSBAND_READ(height);
  CROSSBAND_READ(channels);
  CROSSBAND_READ(dtype);
  CROSSBAND_READ(data);
  const double bits = std::stoi(message.dtype.substr(message.dtype.find_first_of("1368")));
  if (message.data.size() != bits / 8 * message.width * message.height * message.channels) {
    throw std::runtime_error("an image's data does not have the size that its layout states");
  }
  return message;
}

inline Calibration parse_calibration(const msgpack::object& body) {
  Calibration message{};
  CROSSBAND_READ(homography);
  CROSSBAND_READ(epipole);
  CROSSBAND_READ(rotation);
  CROSSBAND_READ(translation);
  message.has_distortion = find_field(body, "distortion");
  return message;
}

inline Registration parse_registration(const msgpack::object& body) {
  Registration message{};
  CROSSBAND_READ(grid_to_thermal);
  msgpack::object field;
  read_field(body, "field", field);
  message.field = parse_image(field);
  return message;
}

inline Matches parse_matches(const msgpack::object& body,
                             const std::array<std::string_view, 2>& pixels) {
  Matches message{};
  CROSSBAND_READ(rig);
  CROSSBAND_READ(run_id);
  CROSSBAND_READ(state);
  CROSSBAND_READ(clock);
  CROSSBAND_READ(model_id);
  CROSSBAND_READ(calibration_id);
  CROSSBAND_READ(seq);
  CROSSBAND_READ(visible_frame);
  CROSSBAND_READ(thermal_frame);
  CROSSBAND_READ(visible_time_ns);
  CROSSBAND_READ(thermal_time_ns);
  CROSSBAND_READ(latency_ns);
  CROSSBAND_READ(visible_size);
  CROSSBAND_READ(thermal_size);
  CROSSBAND_READ(visible_xy);
  CROSSBAND_READ(thermal_xy);
  CROSSBAND_READ(score);
  CROSSBAND_READ(track_id);
  CROSSBAND_READ(sigma_px);
  CROSSBAND_READ(position_xyz);
  const auto count = message.score.size();
  bool is_consistent = message.visible_xy.size() == count && message.thermal_xy.size() == count;
  for (auto size : {message.track_id.size(), message.sigma_px.size(), message.position_xyz.size()}) {
    is_consistent &= size == 0 || size == count;
  }
  if (!is_consistent) throw std::runtime_error("a message's points and scores differ in number");
  if (auto* map = find_field(body, "calibration")) message.calibration = parse_calibration(*map);
  if (auto* map = find_field(body, "registration")) message.registration = parse_registration(*map);
  if (auto* map = find_field(body, "visible_image")) {
    message.visible_image = parse_image(*map, pixels[0]);
  }
  if (auto* map = find_field(body, "thermal_image")) {
    message.thermal_image = parse_image(*map, pixels[1]);
  }
  return message;
}

inline Status parse_status(const msgpack::object& body) {
  Status message{};
  CROSSBAND_READ(rig);
  CROSSBAND_READ(run_id);
  CROSSBAND_READ(mode);
  CROSSBAND_READ(state);
  CROSSBAND_READ(detail);
  CROSSBAND_READ(last_seq);
  if (auto* map = find_field(body, "calibration")) read_field(*map, "homography", message.homography);
  return message;
}

#undef CROSSBAND_READ

}  // namespace detail

// `frame` is an ASCII topic, one space and a msgpack map; `pixels` are the parts that follow it.
// Throws std::exception if they are malformed.
inline Message decode(std::string_view frame, const std::array<std::string_view, 2>& pixels = {}) {
  const auto space = frame.find(' ');
  if (space == frame.npos) throw std::runtime_error("not a crossband message");
  const auto packed = frame.substr(space + 1);
  const msgpack::unpack_limit limit(256, 256, packed.size(), packed.size(), 0, 8);
  const auto handle = msgpack::unpack(packed.data(), packed.size(), nullptr, nullptr, limit);
  int schema = 0;
  detail::read_field(*handle, "schema", schema);
  if (schema > kSchema) {
    throw std::runtime_error("a message has schema " + std::to_string(schema) +
                             ": update crossband.hpp");
  }
  const auto kind = frame.substr(0, frame.find('/'));
  if (kind == "matches" || kind == "client") return detail::parse_matches(*handle, pixels);
  if (kind == "status") return detail::parse_status(*handle);
  throw std::runtime_error("unknown topic " + std::string(frame.substr(0, space)));
}

// The 40-character keys inside the files that `crossband keys` makes.
struct Keys {
  std::string server_public, client_public, client_secret;
};

// What to request on each match message, besides the matches.
struct Extras {
  bool frames = false, registration = false;
};

// The daemon may start later, or restart. Use it from one thread.
class Subscriber {
 public:
  explicit Subscriber(const std::string& endpoint = "tcp://127.0.0.1:5757",
                      const std::optional<Keys>& keys = std::nullopt, Extras extras = {}) {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::maxmsgsize, extras.frames ? kMaxImageBytes : kMaxMessageBytes);
    socket_.set(zmq::sockopt::ipv6, endpoint.find('[') != endpoint.npos);
    socket_.set(zmq::sockopt::tcp_keepalive, 1);  // finds a daemon that lost power
    socket_.set(zmq::sockopt::tcp_keepalive_idle, 2);
    socket_.set(zmq::sockopt::tcp_keepalive_intvl, 1);
    if (keys) {
      socket_.set(zmq::sockopt::curve_serverkey, keys->server_public);
      socket_.set(zmq::sockopt::curve_publickey, keys->client_public);
      socket_.set(zmq::sockopt::curve_secretkey, keys->client_secret);
    }
    std::string requests = extras.frames ? "frames" : "";
    if (extras.registration) requests += extras.frames ? "+registration" : "registration";
    socket_.set(zmq::sockopt::subscribe, "status/");
    if (requests.empty()) socket_.set(zmq::sockopt::subscribe, "matches/");
    socket_.set(zmq::sockopt::subscribe, "client/" + client_id_ + "/" + requests + "/");
    zmq_socket_monitor(socket_.handle(), "inproc://monitor",
                       ZMQ_EVENT_CONNECTED | ZMQ_EVENT_DISCONNECTED);
    events_.set(zmq::sockopt::rcvhwm, 0);  // a full queue would block ZeroMQ's I/O thread
    events_.connect("inproc://monitor");
    socket_.connect(endpoint);
  }

  ~Subscriber() { zmq_socket_monitor(socket_.handle(), nullptr, 0); }

  // The next message, or nothing after the timeout. A replay that was killed gives `finished`.
  std::optional<Message> recv(std::chrono::milliseconds timeout) {
    const bool is_cut_off = check_disconnected() && replay_status_;  // before the queue is read
    socket_.set(zmq::sockopt::rcvtimeo, is_cut_off ? 0 : static_cast<int>(timeout.count()));
    std::vector<zmq::message_t> parts;
    if (!zmq::recv_multipart(socket_, std::back_inserter(parts))) {
      if (!is_cut_off) return std::nullopt;
      replay_status_->state = "finished";
      replay_status_->detail = "error: the replay closed its connection before its last message";
      return *std::exchange(replay_status_, std::nullopt);
    }
    parts.resize(3);
    const auto frame = parts[0].to_string_view();
    auto message = decode(frame, {parts[1].to_string_view(), parts[2].to_string_view()});
    if (const auto* matches = std::get_if<Matches>(&message)) {
      count_lost(matches->run_id, matches->seq, 1);
      if (frame.rfind("client/", 0) == 0) send_acknowledgment();
    } else {
      const auto& status = std::get<Status>(message);
      if (status.state == "finished" && status.last_seq) count_lost(status.run_id, *status.last_seq, 0);
      if (status.ends_replay()) send_acknowledgment();
      replay_status_.reset();
      if (status.mode == "replay" && !status.ends_replay()) replay_status_ = status;
    }
    return message;
  }

  // Match messages that were published since the first received, and never came.
  std::int64_t lost() const { return lost_; }

 private:
  void send_acknowledgment() {
    socket_.set(zmq::sockopt::subscribe, "ack/" + client_id_);
    socket_.set(zmq::sockopt::unsubscribe, "ack/" + client_id_);
  }

  bool check_disconnected() {
    std::vector<zmq::message_t> parts;
    while (zmq::recv_multipart(events_, std::back_inserter(parts), zmq::recv_flags::dontwait)) {
      is_disconnected_ = *parts[0].data<std::uint16_t>() == ZMQ_EVENT_DISCONNECTED;
      parts.clear();
    }
    return is_disconnected_;
  }

  void count_lost(const std::string& run_id, std::int64_t seq, int received) {
    if (run_id == run_id_) lost_ += std::max<std::int64_t>(0, seq - seq_ - received);
    run_id_ = run_id;
    seq_ = seq;
  }

  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::sub};
  zmq::socket_t events_{context_, zmq::socket_type::pair};
  std::string client_id_ = std::to_string(std::random_device{}()), run_id_;
  std::optional<Status> replay_status_;  // the last one, while a replay runs
  bool is_disconnected_ = false;
  std::int64_t seq_ = 0, lost_ = 0;
};

}  // namespace crossband
