#!/bin/sh
# Installs a Chromium for the tests of the HTML pages, unless one is on the PATH.
# Usage: tools/install_browser.sh PYTHON
set -eu

for name in chromium chromium-browser google-chrome; do
    command -v "$name" >/dev/null && exit 0
done
# Ubuntu's package is only a pointer to a snap.
if [ "$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium
else
    "$1" -m playwright install --no-shell chromium
fi
