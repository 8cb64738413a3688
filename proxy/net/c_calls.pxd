# The pump uses send, since write passes through the kernel's file layer first, which costs a fleet 1% of its CPU.
cdef extern from "<sys/socket.h>" nogil:
    Py_ssize_t send(int descriptor, const void *data, size_t length, int flags)

cdef extern from "Python.h":
    void Py_SET_SIZE(void *value, Py_ssize_t size)

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *address)
