"""Runs a command on a terminal of 30 by 100, joined to this process's streams.

SIGUSR1 makes the terminal 40 by 120. SIGUSR2 closes it, as closing its window would.
"""

import fcntl
import os
import pty
import select
import signal
import struct
import sys
import termios


def resize(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


pid, master = pty.fork()
if pid == 0:
    resize(0, 30, 100)
    os.execvp(sys.argv[1], sys.argv[1:])
signal.signal(signal.SIGUSR1, lambda *_: resize(master, 40, 120))
signal.signal(signal.SIGUSR2, lambda *_: os.close(master))
try:
    while True:
        source = select.select([master, 0], [], [])[0][0]
        data = os.read(source, 65536)
        if not data:
            os.close(master)
            break
        os.write(1 if source == master else master, data)
except OSError:
    pass
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
