from extproc.config import Config, parse_config
from extproc.config.restart import awaiting_restart


def test_switches_inside_a_section_need_a_restart_and_their_neighbours_do_not():
    switched = parse_config(b"{log: {level: debug}, ledger: {enabled: false}, batches: {enabled: false}}")
    assert awaiting_restart(Config(), switched) == ["log.level", "ledger.enabled", "batches.enabled"]
    assert awaiting_restart(Config(), parse_config(b"{log: {text: true}, ledger: {retentionDays: 7}}")) == []
