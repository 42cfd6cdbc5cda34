"""The proxy and the certificates that the environment names."""

import ipaddress
import os
import ssl
import urllib.request

import httpx

from natter.agent.errors import ConfigError

_CA_FILE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def trust_and_proxy(url: httpx.URL) -> tuple[ssl.SSLContext, httpx.Proxy | None]:
    proxy = _proxy_for(url)
    uses_tls = url.scheme == "https" or (proxy and proxy.url.scheme == "https")
    # Loading certificates takes tens of milliseconds, which plain HTTP can do without.
    trust = _certificates() if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return trust, proxy


def _certificates() -> ssl.SSLContext:
    for variable in _CA_FILE_VARIABLES:
        if path := os.environ.get(variable):
            try:
                return ssl.create_default_context(cafile=path)
            except OSError as error:
                raise ConfigError(f"{variable}: cannot load certificates from {path}: {error.strerror}") from None
    return httpx.create_ssl_context()


def _proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or _is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    address = proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}"
    try:
        if address.startswith(("http://", "https://")):
            return httpx.Proxy(address)
    except httpx.InvalidURL:
        pass
    raise ConfigError(f"{scheme.upper()}_PROXY must be an http:// or https:// URL")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
