"""Our subset of the ext_proc messages has Envoy's own numbers and types."""

import dataclasses

import grpc
import pytest
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.extensions.filters.http.ext_proc import v3 as settings
from envoy_data_plane.envoy.service.ext_proc import v3 as service
from envoy_data_plane.envoy.type import v3 as types
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from extproc.envoy import messages
from extproc.envoy.grpcio_server import TESTED_GRPCIO
from extproc.envoy.wire.ext_proc_pb2 import DESCRIPTOR, ProcessingResponse

# Types that are the same on the wire.
WIRE_TYPES = {"string": "bytes", "int32": "enum", "map": "message"}


def envoys(name):
    return next(getattr(module, name) for module in (service, settings, core, types) if hasattr(module, name))


@pytest.mark.parametrize("name", list(DESCRIPTOR.message_types_by_name))
def test_a_message_matches_envoys(name):
    theirs = {field.name: field.metadata["betterproto"] for field in dataclasses.fields(envoys(name))}
    for field in DESCRIPTOR.message_types_by_name[name].fields:
        ours, other = (
            FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower(),
            theirs[field.name],
        )
        assert field.number == other.number
        assert WIRE_TYPES.get(ours, ours) == WIRE_TYPES.get(other.proto_type, other.proto_type)


def test_the_enums_match_envoys():
    messages = DESCRIPTOR.message_types_by_name
    for ours, theirs in (
        (DESCRIPTOR.enum_types_by_name["BodySendMode"], settings.ProcessingModeBodySendMode),
        (messages["CommonResponse"].enum_types[0], service.CommonResponseResponseStatus),
        (messages["HeaderValueOption"].enum_types[0], core.HeaderValueOptionHeaderAppendAction),
    ):
        assert {value.name: value.number for value in ours.values}.items() <= {
            member.name: member.value for member in theirs
        }.items()


def test_the_locked_grpcio_is_one_that_takes_the_short_round_trip():
    """After an upgrade, add the new version to TESTED_GRPCIO and see that all other tests still pass."""
    assert grpc.__version__.startswith(TESTED_GRPCIO)


@pytest.mark.parametrize("length", [0, 1, 119, 127, 128, 2048, 2049, 70_000])
def test_a_replaced_chunk_is_encoded_as_protobuf_would(length):
    chunk = (b"\0data\xff" * length)[:length]
    expected = ProcessingResponse(response_body={"response": {"body_mutation": {"body": chunk}}})
    assert messages.replace_chunk(chunk) == expected.SerializeToString()
