/* Debian's libzstd.a calls these checked copies of glibc's, which musl lacks. */
#include <stdlib.h>
#include <string.h>

void *__memmove_chk(void *to, const void *from, size_t size, size_t room)
{
	if (size > room)
		abort();
	return memmove(to, from, size);
}

void *__memcpy_chk(void *to, const void *from, size_t size, size_t room)
{
	return __memmove_chk(to, from, size, room);
}

void *__memset_chk(void *to, int byte, size_t size, size_t room)
{
	if (size > room)
		abort();
	return memset(to, byte, size);
}
