# The context holds a static binary and an empty directory; `deploy/cluster build` makes both.
# So the build pulls nothing.
FROM scratch
COPY weir /weir
# A new named volume takes its owner from this directory.
COPY --chown=65532:65532 data /data
USER 65532:65532
ENV WEIR_DATA_DIR=/data \
    WEIR_PULSAR_ADDR=0.0.0.0:6650 \
    WEIR_NATS_ADDR=0.0.0.0:4222 \
    WEIR_HTTP_ADDR=0.0.0.0:8080
EXPOSE 6650 4222 8080
HEALTHCHECK --interval=5s --timeout=10s --start-period=30s CMD ["/weir", "health"]
ENTRYPOINT ["/weir"]
CMD ["serve"]
