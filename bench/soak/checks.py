from dataclasses import dataclass


@dataclass
class Checks:
    failed: int = 0

    def expect(self, holds: bool, what: str) -> None:
        self.failed += not holds
        print(f"  {'ok    ' if holds else 'FAILED'} {what}", flush=True)
