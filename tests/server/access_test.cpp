// Who is let in, for every way of starting a server.
#include "server/access.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "frontend/json/api_error.h"

namespace moebius {
namespace {

using testing::MatchesRegex;

// "ok", or the status and the error's code.
std::string verdict(const AccessPolicy& policy, const HttpHead& head, Audience audience) {
  try {
    std::ignore = policy.admit(head, audience);
    return "ok";
  } catch (const ApiError& error) {
    const std::string json = error.json();
    const std::size_t code = json.rfind(":\"") + 2;
    return std::to_string(static_cast<int>(error.status())) + " " + json.substr(code, json.rfind('"') - code);
  }
}

TEST(AccessPolicy, WhereNoKeyIsNeededAdmitsProgramsAndItsOwnPageOnly) {
  struct Case {
    HttpHead head;
    bool on_loopback;
    bool beyond;
  };
  const std::vector<Case> cases = {
      {{}, true, true},
      {{.host = "LocalHost:8000"}, true, true},
      {{.host = "[::1]:8000", .origin = "http://[::1]:8000", .fetch_site = "same-origin"}, true, true},
      {{.host = "127.0.0.1:8000", .fetch_site = "none"}, true, true},
      {{.host = "llm.example:443", .origin = "https://llm.example:443"}, true, true},
      {{.host = "127.0.0.1:8000", .origin = "https://llm.example"}, true, true},  // a proxy that rewrites Host
      {{.host = "127.0.0.1:8000", .origin = "https://proxy.example", .fetch_site = "same-origin"}, true, true},
      {{.host = "other.example", .origin = "https://other.example", .fetch_site = "same-origin"}, false, false},
      {{.host = "service.example"}, false, true},
      {{.host = "localhost.other.example"}, false, true},
      {{.host = "other.example:8000", .origin = "http://other.example:8000"}, false, false},  // DNS rebinding
      {{.host = "127.0.0.1:8000", .origin = "https://other.example"}, false, false},
      {{.host = "127.0.0.1:8000", .origin = "http://127.0.0.1:3000"}, false, false},
      {{.host = "127.0.0.1:8000", .origin = "null"}, false, false},
      {{.origin = "null"}, false, false},
      {{.host = "127.0.0.1:8000", .fetch_site = "cross-site"}, false, false},
  };
  const std::vector<std::string> names = {"LLM.example"};
  for (const bool on_loopback : {true, false}) {
    const auto policy = [&](AccessOptions options) {
      options.allowed_hosts = names;
      return AccessPolicy(std::move(options), "127.0.0.1", on_loopback);
    };
    const AccessPolicy opened = policy({.api_keys = {"user"}, .allow_unauthenticated_control = true});
    for (const Case& one : cases) {
      SCOPED_TRACE(one.head.host + " from " + one.head.origin);
      const auto expected = MatchesRegex((on_loopback ? one.on_loopback : one.beyond) ? "ok" : "403 .*_not_allowed");
      EXPECT_THAT(verdict(policy({}), one.head, Audience::kClients), expected);
      EXPECT_THAT(verdict(policy({.admin_api_key = "admin"}), one.head, Audience::kClients), expected);
      EXPECT_THAT(verdict(opened, one.head, Audience::kClientsAndTrainers), expected);
      EXPECT_THAT(verdict(opened, one.head, Audience::kControllers), expected);
    }
  }
}

TEST(AccessPolicy, WithAKeyAdmitsThatKeyOnly) {
  const AccessPolicy for_clients({.api_keys = {"first", "abc", "last"}}, "127.0.0.1", true);
  const AccessPolicy for_control({.admin_api_key = "abc"}, "127.0.0.1", true);
  for (const char* right : {"Bearer abc", "bearer  abc"}) {
    const HttpHead head{.host = "any.example", .origin = "app://any", .authorization = right};
    EXPECT_EQ(verdict(for_clients, head, Audience::kClients), "ok");
    EXPECT_EQ(verdict(for_control, head, Audience::kControllers), "ok");
  }
  for (const char* wrong : {"", "abc", "Bearer", "Bearer ", "Bearer ab", "Bearer abcabc", "Bearer ABC", "Digest abc"}) {
    EXPECT_EQ(verdict(for_clients, {.authorization = wrong}, Audience::kClients), "401 invalid_api_key") << wrong;
    EXPECT_EQ(verdict(for_control, {.authorization = wrong}, Audience::kControllers), "401 invalid_admin_key") << wrong;
  }
}

TEST(AccessPolicy, AnAllowedOriginIsAClientAndNothingMore) {
  const HttpHead page{.host = "127.0.0.1:8000", .origin = "https://app.example", .fetch_site = "cross-site"};
  for (const char* allowed : {"https://app.example", "*"}) {
    const AccessPolicy open({.allowed_origins = {allowed}}, "127.0.0.1", true);
    EXPECT_EQ(verdict(open, page, Audience::kClients), "ok");
    EXPECT_EQ(verdict(open, page, Audience::kClientsAndTrainers), "403 origin_not_allowed");
    EXPECT_EQ(verdict(open, page, Audience::kControllers), "403 origin_not_allowed");
    EXPECT_EQ(verdict(open, {.host = "app.example", .origin = page.origin}, Audience::kClients),
              "403 host_not_allowed");
    EXPECT_EQ(verdict(open, {.fetch_site = "cross-site"}, Audience::kClients), "403 origin_not_allowed");
    const AccessPolicy keyed({.api_keys = {"user"}, .allowed_origins = {allowed}}, "127.0.0.1", true);
    EXPECT_EQ(verdict(keyed, page, Audience::kClients), "401 invalid_api_key");
  }
}

TEST(AllowedOrigins, MatchWholeAndMustBeAsBrowsersSendThem) {
  const AllowedOrigins origins({"https://app.example", "http://[::1]:3000"});
  for (const char* other : {"", "null", "http://app.example", "https://app.example:8443", "https://app.example.org"}) {
    EXPECT_EQ(origins.fields_for({.origin = other}), "Vary: Origin\r\n") << other;
  }
  EXPECT_EQ(AllowedOrigins({}).fields_for({.origin = "https://app.example"}), "");
  for (const char* wrong : {"", "null", "app.example", "https://app.example/", "https://*.example",
                            "https://App.example", "https://app.example:443", "https://a\r\nb"}) {
    EXPECT_THROW(AllowedOrigins({wrong}), Error) << wrong;
  }
}

TEST(AccessPolicy, ControlNeedsTheAdminKeyUnlessItIsOpened) {
  constexpr const char* kClosed = "403 control_disabled";
  constexpr const char* kNoKey = "401 invalid_admin_key";
  struct Case {
    AccessOptions options;
    bool on_loopback;
    std::array<const char*, 3> verdicts;  // with no key, with "user", and with "admin"
  };
  const std::vector<Case> cases = {
      {{}, true, {"ok", "ok", "ok"}},
      {{}, false, {kClosed, kClosed, kClosed}},
      {{.api_keys = {"user"}}, true, {kClosed, kClosed, kClosed}},
      {{.api_keys = {"user"}}, false, {kClosed, kClosed, kClosed}},
      {{.admin_api_key = "admin"}, true, {kNoKey, kNoKey, "ok"}},
      {{.api_keys = {"user"}, .admin_api_key = "admin"}, false, {kNoKey, "403 invalid_admin_key", "ok"}},
      {{.api_keys = {"user"}, .admin_api_key = "user"}, false, {kNoKey, "ok", kNoKey}},
      {{.allow_unauthenticated_control = true}, false, {"ok", "ok", "ok"}},
      {{.api_keys = {"user"}, .allow_unauthenticated_control = true}, false, {"ok", "ok", "ok"}},
  };
  for (const auto& [options, on_loopback, verdicts] : cases) {
    const AccessPolicy policy(options, "127.0.0.1", on_loopback);
    const auto of = [&](const char* key) { return verdict(policy, {.authorization = key}, Audience::kControllers); };
    EXPECT_THAT((std::array{of(""), of("Bearer user"), of("Bearer admin")}), testing::ElementsAreArray(verdicts));
  }
}

}  // namespace
}  // namespace moebius
