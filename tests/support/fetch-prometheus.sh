#!/bin/sh
# Unpacks Prometheus 3 into FOLDER/bin, and changes nothing else on the machine.
# Debian's releases and conda-forge have only version 2, so it comes from Debian's unstable suite,
# through the mirror that apt already uses. Its programs need only glibc.
set -eu
folder=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') || {
    echo "apt has no Debian mirror: put Prometheus 3's prometheus and promtool on PATH." >&2
    exit 1
}
mkdir -p lists/partial parts
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" > sid.list
apt() {
    apt-get -qq -o Dir::Etc::SourceList="$work/sid.list" -o Dir::Etc::SourceParts="$work/parts" \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" "$@"
}
apt update
apt download prometheus/sid promtool/sid
for package in *.deb; do dpkg-deb --extract "$package" root; done
install -D --target-directory "$folder/bin" root/usr/bin/prometheus root/usr/bin/promtool
