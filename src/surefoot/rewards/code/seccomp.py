"""The system calls that sandboxed code may make, as a seccomp program. Every other call fails with EPERM."""

import errno
import struct

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # The kernel's AUDIT_ARCH values.

# name:x86_64:aarch64, with "-" where a machine lacks the call. None of these reaches another process or the network
# or changes a file's metadata. sendto and recvfrom have only a connected socket pair to work on, which asyncio needs.
_ALWAYS_ALLOWED = """
read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 lseek:8:62 close:3:57 dup:32:23 dup2:33:- dup3:292:24
pipe2:293:59 stat:4:- lstat:6:- fstat:5:80 newfstatat:262:79 statx:332:291 access:21:- faccessat:269:48 readlink:89:-
readlinkat:267:78 getdents64:217:61 getcwd:79:17 mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233
brk:12:214 futex:202:98 set_robust_list:273:99 rseq:334:293 sched_yield:24:124 sched_getaffinity:204:123
rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139 sigaltstack:131:132 restart_syscall:219:128 alarm:37:-
setitimer:38:103 nanosleep:35:101 clock_nanosleep:230:115 clock_gettime:228:113 clock_getres:229:114
gettimeofday:96:169 times:100:153 getrusage:98:165 getrandom:318:278 uname:63:160 sysinfo:99:179 getpid:39:172
gettid:186:178 getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177 poll:7:- ppoll:271:73 select:23:-
pselect6:270:72 epoll_create1:291:20 epoll_ctl:233:21 epoll_wait:232:- epoll_pwait:281:22 getsockname:51:204
sendto:44:206 recvfrom:45:207 exit:60:93 exit_group:231:94
"""
_O_TRUNC = 0o1000
_CLONE_THREAD = 0x10000
_ALL_BITS = 0xFFFFFFFF
# The call, which argument to look at, a mask, and the masked values that are allowed.
_ALLOWED_BY_ARGUMENT = [
    ("clone:56:220", 0, _CLONE_THREAD, [_CLONE_THREAD]),  # Threads, never processes.
    # Before Linux 6.2, Landlock misses truncation by an open that does not ask to write.
    ("openat:257:56", 2, _O_TRUNC | 3, [0, 1, 2, _O_TRUNC | 1, _O_TRUNC | 2]),
    ("open:2:-", 1, _O_TRUNC | 3, [0, 1, 2, _O_TRUNC | 1, _O_TRUNC | 2]),
    ("fcntl:72:25", 1, _ALL_BITS, [0, 1, 2, 3, 4, 1030]),  # Duplication and flags. F_SETOWN could send signals.
    ("ioctl:16:29", 1, _ALL_BITS, [0x5401, 0x5421, 0x5450, 0x5451]),  # TCGETS, FIONBIO, FIONCLEX, FIOCLEX.
    ("prlimit64:302:261", 0, _ALL_BITS, [0]),  # Its own limits only.
    ("socketpair:53:199", 1, 0xF, [1]),  # A stream pair cannot address anything else.
]
_CLONE3 = 435
_LOAD = 0x20
_AND = 0x54
_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000
_KILL = 0x80000000


def _instruction(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)


def _if_equal(value: int, instructions: list[bytes]) -> list[bytes]:
    return [_instruction(_IF_EQUAL, value, skip_if_false=len(instructions)), *instructions]


def build_filter(machine: str) -> bytes:
    column = 1 + list(MACHINES).index(machine)
    allow = [_instruction(_RETURN, _ALLOW)]
    deny = [_instruction(_RETURN, _FAIL | errno.EPERM)]
    rules = [(call, allow) for call in _ALWAYS_ALLOWED.split()]
    for call, argument, mask, values in _ALLOWED_BY_ARGUMENT:
        check = [_instruction(_LOAD, 16 + 8 * argument), _instruction(_AND, mask)]
        for value in values:
            check += _if_equal(value, allow)
        rules.append((call, check + deny))
    # A 32-bit call has other numbers, so it must not get as far as the table.
    program = [
        _instruction(_LOAD, 4),
        _instruction(_IF_EQUAL, MACHINES[machine], 1),
        _instruction(_RETURN, _KILL),
        _instruction(_LOAD, 0),
    ]
    for call, instructions in rules:
        number = call.split(":")[column]
        if number != "-":
            program += _if_equal(int(number), instructions)
    # A filter cannot read clone3's flags. ENOSYS makes the C library fall back to clone.
    program += _if_equal(_CLONE3, [_instruction(_RETURN, _FAIL | errno.ENOSYS)])
    return b"".join(program + deny)
