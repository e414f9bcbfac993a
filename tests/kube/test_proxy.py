import pytest

from gangline.kube.proxy import proxy_for

PROXY = "http://proxy.example:3128"


@pytest.mark.parametrize(
    ("server", "exempt", "proxied"),
    [
        ("api.corp.example", "", True),
        ("api.corp.example", "*", False),
        ("api.corp.example", "other, CORP.example", False),
        ("corp.example", "corp.example", False),
        ("corp.example", ".corp.example", True),
        ("api.corp.example", "*.corp.example", False),
        ("notcorp.example", "corp.example,,", True),
        ("api.example:6443", "api.example:6443", False),
        ("api.example:6443", "api.example:443", True),
        ("api.example", "api.example:443", False),
        ("192.0.2.1", "192.0.2.0/24", False),
        ("192.0.2.1", "192.0.2.128/25,2.1,::/0", True),
        ("192.0.2.1:6443", "192.0.2.1", False),
        ("[2001:db8::1]", "2001:db8::/32", False),
        ("[2001:db8::1]", "[2001:db8::1]:443", False),
        ("[2001:db8::1]", "2001:db8::2", True),
        ("localhost:6443", "", False),
        ("127.0.0.2", "", False),
        ("[::1]", "", False),
    ],
)
def test_no_proxy_exempts_domains_addresses_and_ranges(server, exempt, proxied):
    proxy, _ = proxy_for(f"https://{server}", {"HTTPS_PROXY": PROXY, "NO_PROXY": exempt})
    assert proxy == (PROXY if proxied else "")


@pytest.mark.parametrize(
    ("scheme", "environment", "proxy"),
    [
        ("https", {"https_proxy": "a:1"}, "http://a:1"),
        ("https", {"https_proxy": "a:1", "HTTPS_PROXY": "https://b"}, "https://b"),
        ("https", {"https_proxy": "a:1", "no_proxy": "example"}, ""),
        ("https", {"HTTP_PROXY": "a:1"}, ""),
        ("http", {"HTTP_PROXY": "a:1", "HTTPS_PROXY": "b:1"}, "http://a:1"),
    ],
)
def test_the_variable_goes_by_the_scheme_and_upper_case_wins(scheme, environment, proxy):
    assert proxy_for(f"{scheme}://api.example", environment)[0] == proxy
