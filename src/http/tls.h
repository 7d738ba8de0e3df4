// TLS between a connection's bytes and its requests and replies. It knows no socket, and hides OpenSSL.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct ssl_ctx_st;
struct ssl_st;

namespace moebius {

// Both in PEM.
struct TlsFiles {
  std::filesystem::path certificate;  // then the rest of its chain; without it there is no TLS
  std::filesystem::path key;          // if empty, the certificate's file has it
};

class TlsContext {
 public:
  // Throws an Error that names the file at fault.
  explicit TlsContext(const TlsFiles& files);

 private:
  friend class TlsSession;
  std::shared_ptr<ssl_ctx_st> context_;
};

// The server's side of one connection. Whatever it has to say, a handshake's messages too, gathers in unsent().
class TlsSession {
 public:
  explicit TlsSession(const TlsContext& context);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Takes all of `received`. Returns false if the client has ended the session or broken its rules.
  [[nodiscard]] bool decrypt(std::string_view received, std::string& inbox);
  // Takes a few records' worth, so that a backlog is held only once. Returns how many bytes, and 0 after a failure.
  [[nodiscard]] std::size_t encrypt(std::string_view plain);
  // Tells the client that nothing was cut off. Calling it again does nothing.
  void finish();

  [[nodiscard]] bool is_established() const { return established_; }
  [[nodiscard]] std::string_view unsent() const { return unsent_; }
  void mark_sent(std::size_t bytes);

 private:
  struct Wire;

  ssl_st* ssl_;
  std::string_view received_;  // only during decrypt
  std::string unsent_;
  bool established_ = false;
};

}  // namespace moebius
