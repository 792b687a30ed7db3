from dataclasses import dataclass

from load_tests.traffic.base import Traffic
from modeling.kinds.request import Piece


@dataclass(frozen=True)
class ParityReply(Piece):
    odd: bool


def find_fault(body, reply):
    return None if isinstance(reply.get("odd"), bool) else "there is no answer"


TRAFFIC = Traffic("/v1/parity", lambda body, nonce: {"number": nonce % 256}, find_fault)
