#include "http/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <new>
#include <system_error>

#include "base/error.h"

namespace moebius {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr std::size_t kRecordsAtOnce = 4;

// The first of OpenSSL's errors is the cause.
void require_success(int result, const std::string& what) {
  if (result != 1) {
    const unsigned long code = ERR_get_error();
    const char* reason = ERR_reason_error_string(code);
    ERR_clear_error();
    throw Error(what + ": " + (reason != nullptr ? reason : std::generic_category().message(ERR_GET_REASON(code))));
  }
}

}  // namespace

// OpenSSL's own memory streams would keep their largest size for as long as a connection is idle.
struct TlsSession::Wire {
  static TlsSession& session_of(BIO* wire) { return *static_cast<TlsSession*>(BIO_get_data(wire)); }

  static int read(BIO* wire, char* bytes, int room) {
    std::string_view& received = session_of(wire).received_;
    BIO_clear_retry_flags(wire);
    if (received.empty()) {
      BIO_set_retry_read(wire);
      return -1;
    }
    const std::size_t count = received.copy(bytes, room);
    received.remove_prefix(count);
    return static_cast<int>(count);
  }

  static int write(BIO* wire, const char* bytes, int count) {
    session_of(wire).unsent_.append(bytes, count);
    return count;
  }

  static BIO* open(TlsSession& session) {
    static const BIO_METHOD* const kMethod = [] {
      BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "wire");
      BIO_meth_set_read(method, read);
      BIO_meth_set_write(method, write);
      BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
      return method;
    }();
    BIO* wire = BIO_new(kMethod);
    if (wire != nullptr) {
      BIO_set_data(wire, &session);
    }
    return wire;
  }
};

TlsContext::TlsContext(const TlsFiles& files) {
  // Its configuration, which can load code, would be looked for where the machine that built this had it.
  OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
  context_.reset(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* context = context_.get();
  check(context != nullptr, "OpenSSL starts");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20");  // TLS 1.3 has only such ones
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);                        // clients hold their tickets
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });  // or it asks the terminal

  require_success(SSL_CTX_use_certificate_chain_file(context, files.certificate.c_str()),
                  "cannot read a certificate in PEM from --ssl-certfile " + files.certificate.string());
  const std::filesystem::path& key = files.key.empty() ? files.certificate : files.key;
  const std::string no_key =
      key.string() + " must have the certificate's private key, in PEM and without a password (--ssl-keyfile)";
  require_success(SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM), no_key);
  require_success(SSL_CTX_check_private_key(context), no_key);
}

TlsSession::TlsSession(const TlsContext& context) : ssl_(SSL_new(context.context_.get())) {
  BIO* wire = ssl_ == nullptr ? nullptr : Wire::open(*this);
  if (wire == nullptr) {
    SSL_free(ssl_);
    throw std::bad_alloc();
  }
  SSL_set_bio(ssl_, wire, wire);
  SSL_set_accept_state(ssl_);
}

TlsSession::~TlsSession() { SSL_free(ssl_); }

bool TlsSession::decrypt(std::string_view received, std::string& inbox) {
  ERR_clear_error();  // the thread's, where another connection may have left one
  received_ = received;
  std::array<char, kRecordBytes> record{};
  int count = 0;
  while ((count = SSL_read(ssl_, record.data(), record.size())) > 0) {
    inbox.append(record.data(), count);
  }
  received_ = {};
  established_ = established_ || SSL_is_init_finished(ssl_) == 1;
  return SSL_get_error(ssl_, count) == SSL_ERROR_WANT_READ;
}

std::size_t TlsSession::encrypt(std::string_view plain) {
  std::size_t taken = 0;
  SSL_write_ex(ssl_, plain.data(), std::min(plain.size(), kRecordsAtOnce * kRecordBytes), &taken);
  return taken;
}

void TlsSession::finish() {
  if ((SSL_get_shutdown(ssl_) & SSL_SENT_SHUTDOWN) == 0) {
    SSL_shutdown(ssl_);
  }
}

void TlsSession::mark_sent(std::size_t bytes) {
  unsent_.erase(0, bytes);
  if (unsent_.empty()) {
    unsent_.shrink_to_fit();
  }
}

}  // namespace moebius
