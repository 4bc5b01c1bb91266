"""`etnpu.lower` in a process that does other things too."""

import inspect
import io
import logging
import re
import sys
import threading
import warnings

import pytest
import torch

import etnpu
from etnpu._cli.main import _parser
from etnpu._lower.settings import Settings
from etnpu.exir.tests.toy import Fn


class Meanwhile(torch.nn.Linear):
    """Has another thread do `work` whenever it is called."""

    def forward(self, x):
        thread = threading.Thread(target=self.work)
        thread.start()
        thread.join()
        print("from the model")
        logging.getLogger("app").error("from the model")
        return super().forward(x)


def test_other_threads_keep_their_output_warnings_and_random_numbers(capfd, monkeypatch, recwarn):
    model, draws, done = Meanwhile(4, 4), [], threading.Event()
    monkeypatch.setattr(logging.getLogger("app"), "handlers", [logging.StreamHandler(sys.__stderr__)])

    def work():
        draws.append(int(torch.randint(2**40, ())))
        print("printed")
        logging.getLogger("app").error("logged")
        warnings.warn(f"warned {len(draws)}", stacklevel=1)

    model.work = work
    threading.Thread(target=done.wait).start()
    try:
        etnpu.lower(model, torch.rand(2, 4), soc="SM8650")
    finally:
        done.set()
    out, err = capfd.readouterr()
    assert draws and (out, err) == ("printed\n" * len(draws), "logged\n" * len(draws))
    assert sum("warned" in str(each.message) for each in recwarn) == len(draws)
    assert int(torch.randint(2**40, ())) not in draws


class OnlyWrites:
    write = io.StringIO().write


@pytest.mark.one_in(3)
@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("stream", [None, OnlyWrites()])
def test_any_standard_error_will_do(monkeypatch, stream, verbose):
    monkeypatch.setattr(sys, "stderr", stream)
    assert etnpu.lower(torch.nn.Linear(4, 4), torch.rand(2, 4), soc="SM8650", verbose=verbose).verification
    assert sys.stderr is stream


def test_help_shows_each_option_with_its_type():
    parameters = inspect.signature(etnpu.lower).parameters
    assert list(parameters) == ["model", "inputs", "kwargs", *Settings.names()]
    assert re.findall(r"^ {8}([a-z]\w+): ", etnpu.lower.__doc__, re.MULTILINE) == list(parameters)
    assert parameters["verify"].annotation == "bool" and parameters["verify"].default is True


def test_a_rule_is_turned_off_by_name():
    arguments = _parser().parse_args(["lower", "m.pt2", "--soc", "SM8650", "-o", "m.pte", "--disable-rule", "erf"])
    model, x = Fn(torch.erf), torch.rand(2, 4)
    assert etnpu.lower(model, x, soc="SM8650", verify=False).report.fully_delegated
    with pytest.warns(UserWarning, match="Nothing"):
        assert not etnpu.lower(model, x, soc="SM8650", disabled_rules=arguments.disabled_rules).report.delegates
    with pytest.raises(etnpu.InputError, match=r"no rule 'erff'.*Did you mean erf"):
        etnpu.lower(model, x, soc="SM8650", disabled_rules=["erff"])
