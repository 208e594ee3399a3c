FROM python:3.11.16-slim-trixie AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY service service
# As a variable, the constraints also reach the build backend's own install.
ENV PIP_CONSTRAINT=/src/constraints.txt
RUN python -m venv --without-pip /opt/resay \
 && python -m pip --python /opt/resay/bin/python install --no-cache-dir \
    ".[aws,azure,bucket,google,otel]" dumb-init==1.2.5.post1

FROM python:3.11.16-slim-trixie
COPY --from=build /opt/resay /opt/resay
ENV PATH=/opt/resay/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    RESAY_METRICS_HOST=0.0.0.0 \
    RESAY_METRICS_PORT=9464 \
    RESAY_GATEWAY_HOST=0.0.0.0 \
    RESAY_GATEWAY_PORT=8080
# A number, so that Kubernetes can see that it is not root.
USER 65532:65532
EXPOSE 8080 9464
# Process 1 ignores a signal that it has no handler for. A worker stopped while still importing
# would go on to take requests, until it was killed at the end of its grace period.
ENTRYPOINT ["dumb-init", "--single-child", "--", "resay"]
CMD ["worker"]
