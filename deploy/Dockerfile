# A complete image: forkd, QEMU, a guest kernel, and the tools that build disks.
# From the top of the checkout:
#   docker build -f deploy/Dockerfile --build-arg DIST_VERSION="$(scripts/version)" -t forkd .
ARG GO_IMAGE=golang:1.26-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${GO_IMAGE} AS programs
WORKDIR /src
COPY . .
ARG DIST_VERSION
RUN scripts/build-programs

# The kernel is unpacked, not installed: it needs no initrd and no boot loader.
FROM ${BASE_IMAGE} AS kernel
WORKDIR /tmp
RUN apt-get update \
	&& apt-get download $(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-[0-9]\)/\1/p') \
	&& dpkg-deb --extract linux-image-*.deb /kernel \
	&& rm -rf /kernel/usr/share

FROM ${BASE_IMAGE}
RUN apt-get update \
	&& DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates e2fsprogs mmdebstrap qemu-system-x86 \
	&& apt-get clean \
	&& rm -rf /var/lib/apt/lists/* \
	&& install -d -m 700 /var/lib/forkd /var/cache/forkd
COPY --from=kernel /kernel /usr/lib/forkd/kernel
COPY --from=programs /src/bin/ /usr/local/bin/
COPY LICENSE /usr/share/doc/forkd/
ENV FORKD_HOME=/var/lib/forkd FORKD_CACHE=/var/cache/forkd
# Sandboxes can't outlive the container, so a stop suspends them for the next one.
ENV FORKD_SUSPEND_ON_STOP=true
EXPOSE 8889
ENTRYPOINT ["forkd"]
CMD ["serve", "--listen", "0.0.0.0:8889"]
