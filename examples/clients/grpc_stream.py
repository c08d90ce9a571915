"""Many rows over one stream, from the generated stubs: python grpc_stream.py [ROWS]"""

import os
import sys
from collections.abc import Iterator

import grpc

from scorer_service.v1 import scorer_pb2 as pb
from scorer_service.v1.scorer_pb2_grpc import ScorerServiceStub

TARGET = os.environ.get("SCORER_TARGET", "127.0.0.1:50051")
METADATA = (("authorization", f"Bearer {os.environ['SCORER_API_KEY']}"),)
TEAMS = pb.Choice(options=[pb.Option(name="billing"), pb.Option(name="technical")])
QUESTION = pb.Question(id="team", instructions=pb.Content(text="Which team?"), choice=TEAMS)


def requests(rows: int) -> Iterator[pb.EvaluateStreamRequest]:
    """gRPC takes the next one only when the server has room, so no back-off is needed."""
    for row in range(rows):
        text = f"Ticket {row}: the app will not start." if row else "I was charged twice."
        request = pb.EvaluateRequest(state=pb.Content(text=text), questions=[QUESTION])
        yield pb.EvaluateStreamRequest(id=str(row), request=request)


def main(rows: int) -> None:
    with grpc.insecure_channel(TARGET) as channel:
        for reply in ScorerServiceStub(channel).EvaluateStream(requests(rows), metadata=METADATA):
            if reply.HasField("error"):
                print(reply.id, reply.error.reason, reply.error.message, file=sys.stderr)
            else:
                answer = reply.response.answers[0].choice
                print(reply.id, answer.choice, answer.confidence)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
