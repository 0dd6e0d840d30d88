"""Two machines on one: each has a host name, a network interface and a folder of its own, and no way out.

Where this user may not make namespaces, the two share the host name and the loopback.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

NAMES = {"node0": "10.77.0.1", "node1": "10.77.0.2"}


def _can_make_namespaces():
    probe = ["unshare", "--net", "--uts", "--mount", "ip", "link", "add", "type", "veth"]
    with contextlib.suppress(OSError):
        return subprocess.run(probe, capture_output=True, check=False).returncode == 0
    return False


class Host:
    def __init__(self, name, isolated):
        self.folder, self.log, self.started = Path(name).resolve(), Path(f"{name}.log").resolve(), []
        self.folder.mkdir()
        self.name, self.enter, self.interface, self.holder = "127.0.0.1", [], "lo", None
        if isolated:
            # The holder keeps the namespaces alive until its input closes. Names are looked up in our file alone.
            setup = f"hostname {name} && ip link set lo up && mount --bind hosts /etc/hosts"
            setup += " && mount --bind nsswitch.conf /etc/nsswitch.conf && echo ready && read nothing"
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", setup]
            self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self.holder.stdout.readline() == b"ready\n"
            self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount", f"--wd={self.folder}"]
            self.name, self.interface = name, "eth0"

    def ip(self, arguments):
        subprocess.run([*self.enter, "ip", *arguments.split()], check=True)

    def hide(self, folder):
        """Make another machine's folder empty for this one. Returns whether that is possible here."""
        return bool(self.enter) and subprocess.run([*self.enter, "mount", "-t", "tmpfs", "none", folder], check=True)

    def python(self, *arguments, **variables):
        """Start Python on this machine."""
        variables = os.environ | {"GLOO_SOCKET_IFNAME": self.interface} | variables
        with self.log.open("a") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.folder, "start_new_session": True}
            self.started.append(subprocess.Popen([*self.enter, sys.executable, *arguments], env=variables, **options))
        return self.started[-1]

    def processes(self):
        """All that run here, also those whose parent has gone."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd() == str(self.folder):
                    found.append(process)
        return found

    def send(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def crash(self):
        self.send(signal.SIGSTOP)  # or some would have the time to notice that others are gone
        self.send(signal.SIGKILL)
        for process in self.started:
            process.wait()

    def close(self):
        self.crash()
        if self.holder is not None:
            self.holder.communicate()


@contextlib.contextmanager
def two_hosts():
    Path("hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in NAMES.items()))
    Path("nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
    isolated = _can_make_namespaces()
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(Host(name, isolated))) for name in NAMES]
        if isolated:
            hosts[0].ip(f"link add eth0 type veth peer name eth0 netns {hosts[1].holder.pid}")
            for host in hosts:
                host.ip(f"address add {NAMES[host.name]}/24 dev eth0")
                host.ip("link set eth0 up")
        try:
            yield hosts
        finally:
            for host in hosts:  # pytest shows it if the test has failed
                print(f"--- {host.folder.name}\n{host.log.read_text()[-6000:] if host.log.exists() else ''}")
