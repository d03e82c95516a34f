"""press_ctrl_c.py SHARDWISE: says how often each of two ranks in a terminal gets one Ctrl-C."""

import os
import pty
import re
import sys

RANK = """
import signal, time
told = []
signal.signal(signal.SIGINT, lambda *_: told.append(1))
print("ready", flush=True)
while not told:
    time.sleep(0.001)
time.sleep(0.5)
print(f"<{len(told)}>")
"""

launcher, terminal = pty.fork()
if launcher == 0:
    os.execv(sys.argv[1], [sys.argv[1], "run", "-n", "2", "--", sys.executable, "-c", RANK])
shown = ""
while shown.count("ready") < 2:
    shown += os.read(terminal, 1024).decode()
os.write(terminal, b"\x03")
while shown.count(">") < 2:
    shown += os.read(terminal, 1024).decode()
status = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
print(f"told {' '.join(re.findall('<(.)>', shown))}, status {status}")
