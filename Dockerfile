ARG BASE=docker.io/library/python:3.11-slim

FROM $BASE AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY extproc extproc
RUN python -m venv /opt/extproc
RUN /opt/extproc/bin/pip install --no-cache-dir --constraint requirements.lock '.[nghttp2,tracing]'

FROM $BASE
COPY --from=build /opt/extproc /opt/extproc
ENV PATH=/opt/extproc/bin:$PATH
USER 65532:65532
EXPOSE 9002 8081 9090
ENTRYPOINT ["extproc"]
CMD ["serve", "--grpc-listen=[::]:9002", "--api-listen=[::]:8081", "--admin-listen=[::]:9090"]
