"""The output file survives a kill at any byte, and nothing else is taken for it."""

import pytest

from resay.client.batch.items import JobOptions
from resay.client.batch.job import Job, open_job, record_path
from resay.core.errors import InputError


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def killed_after_two_saves(out):
    with open_job(out, JobOptions()) as job:
        job.begin()
        for names in ("a", "bc"):
            for name in names:
                job.add_answer(name, 7, f"{name}{name}\n".encode())
            job.save(0.5)
        job.add_answer("unsaved", 7, b"unsaved\n")
        return job.state.id


@pytest.mark.parametrize("written", range(3, 10))
def test_a_write_cut_at_any_byte_is_completed(out, written):
    job_id = killed_after_two_saves(out)
    out.write_bytes(out.read_bytes()[:written])
    with open_job(out, JobOptions()) as job:
        job.begin()
        assert (job.state.id, job.state.spent) == (job_id, 0.5)
        assert [job.answered(name) for name in ("a", "c", "unsaved")] == [7, 7, None]
    assert out.read_bytes() == b"aa\nbb\ncc\n"


@pytest.mark.parametrize("cut", [0, 1, 7])
def test_failures_come_off_the_end_for_the_next_run(out, cut):
    with open_job(out, JobOptions()) as job:
        job.begin()
        job.add_failure(b"failed\n")
        job.add_answer("a", 7, b"aa\n")
        job.save(0)
        job.end()
    assert out.read_bytes() == b"aa\nfailed\n"
    out.write_bytes(out.read_bytes()[: 10 - cut])
    with open_job(out, JobOptions()) as job:
        job.begin()
        job.end()
    assert out.read_bytes() == b"aa\n"


@pytest.mark.parametrize("other", [b"ax\nbb\ncc\n", b"aa\nbx", b"aa\nbb\ncc\nmy note", b"a"])
def test_an_output_that_someone_changed_is_left_alone(out, other):
    killed_after_two_saves(out)
    out.write_bytes(other)
    with pytest.raises(InputError, match="has changed since"), open_job(out, JobOptions()):
        pass
    assert out.read_bytes() == other


@pytest.mark.parametrize("written", [None, 0, 5, 11, 22])
def test_a_kill_while_results_are_taken_out_loses_none(out, monkeypatch, written):
    a, b, c = (b'{"id":"%c"}\n' % name for name in b"abc")
    with open_job(out, JobOptions()) as job, monkeypatch.context() as patch:
        job.begin()
        for name, line in zip("abc", (a, b, c), strict=True):
            job.add_answer(name, 7, line)
        job.save(0)
        patch.setattr(Job, "_rewrite", lambda _: None)
        job.keep_only(lambda name: name != "b")
    if written is not None:
        out.write_bytes((a + c)[:written])
    for _ in range(2):
        with open_job(out, JobOptions()) as job:
            job.begin()
            assert ([job.answered(name) for name in "abc"], job.state.answered) == ([7, None, 7], 2)
    assert (out.read_bytes(), out.with_suffix(".jsonl.replaced").read_bytes()) == (a + c, b)


def test_removing_the_output_starts_a_new_job(out):
    job_id = killed_after_two_saves(out)
    out.unlink()
    with open_job(out, JobOptions(samples=2)) as job:
        job.begin()
        assert job.state.id != job_id
        job.add_answer("a", 8, b"new\n")
        job.save(0)
    assert out.read_bytes() == b"new\n"


def test_a_job_killed_before_its_first_result_keeps_its_id(out):
    ids = set()
    for _ in range(2):
        with open_job(out, JobOptions()) as job:
            job.begin()
            ids.add(job.state.id)
    assert len(ids) == 1


def test_other_options_a_second_writer_and_a_foreign_record_are_refused(out):
    killed_after_two_saves(out)
    with pytest.raises(InputError, match="--samples 1"), open_job(out, JobOptions(samples=3)):
        pass
    second = open_job(out, JobOptions())
    with (
        open_job(out, JobOptions()),
        pytest.raises(InputError, match="Another resay batch"),
        second,
    ):
        pass
    record_path(out).write_text("my own notes")
    with pytest.raises(InputError, match="as the job's record"), open_job(out, JobOptions()):
        pass
    assert record_path(out).read_text() == "my own notes"
