/* The one file: this program, and after it the bundle's files, joined and compressed. */
#include "places.h"

#include <sys/auxv.h>
#include <zstd.h>

struct member {
	const char *path;
	mode_t mode;
	off_t size;
};

/* executable.py writes this: MEMBERS with each folder before its files, and the sizes. */
#include "contents.h"

static const struct member members[] = {MEMBERS};
#define FOR_EACH(member) \
	for (const struct member *member = members; \
	     member < members + sizeof(members) / sizeof(*members); member++)

static char *read_contents(void)
{
	char *self = (char *)getauxval(AT_EXECFN);
	char *packed = malloc(PACKED_BYTES), *contents = malloc(UNPACKED_BYTES);
	FILE *file = fopen(access("/proc/self/exe", F_OK) ? self : "/proc/self/exe", "re");

	if (!packed || !contents || !file)
		fail(format("cannot unpack %s (%s)", self, strerror(errno)));
	if (fseek(file, -PACKED_BYTES, SEEK_END) || !fread(packed, PACKED_BYTES, 1, file) ||
	    ZSTD_decompress(contents, UNPACKED_BYTES, packed, PACKED_BYTES) != UNPACKED_BYTES)
		fail(format("%s is cut short or damaged: copy it again", self));
	fclose(file);
	free(packed);
	return contents;
}

/* A crash or a cleaner may have left a file short, or taken it. */
static bool is_there(int bundle, const struct member *member)
{
	struct stat status;

	return !fstatat(bundle, member->path, &status, AT_SYMLINK_NOFOLLOW) &&
	       status.st_mode == member->mode &&
	       (S_ISDIR(member->mode) || status.st_size == member->size);
}

/* A file appears whole or not at all, so several runs may unpack at once. */
static problem write_member(const char *bundle, const struct member *member, const char *bytes)
{
	char *path = format("%s/%s", bundle, member->path), *draft = format("%s.XXXXXX", path);

	if (S_ISDIR(member->mode))
		return mkdir(path, member->mode) && errno != EEXIST ? failed(path) : NULL;

	FILE *file = fdopen(mkostemp(draft, O_CLOEXEC), "w");
	if (!file)
		return failed(path);
	bool whole = fwrite(bytes, 1, member->size, file) == (size_t)member->size;
	if (fclose(file) || !whole || chmod(draft, member->mode) || rename(draft, path)) {
		problem unwritten = failed(path);
		unlink(draft);
		return unwritten;
	}
	return NULL;
}

static problem unpack(const char *bundle)
{
	struct statvfs volume;
	bool complete = true;
	int folder;

	if ((mkdir(bundle, 0755) && errno != EEXIST) ||
	    (folder = open(bundle, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0)
		return failed(bundle);
	FOR_EACH(member)
		complete = complete && is_there(folder, member);
	if (complete)
		return NULL;

	/* The host may be sick for want of space: do not take its last. */
	if (!statvfs(bundle, &volume) && volume.f_blocks &&
	    volume.f_bavail * volume.f_frsize < 2 * UNPACKED_BYTES)
		return format("%s has under %d MiB free", bundle, 2 * UNPACKED_BYTES >> 20);

	char *contents = read_contents(), *bytes = contents;
	problem unwritten = NULL;
	FOR_EACH(member) {
		if (!unwritten && !is_there(folder, member))
			unwritten = write_member(bundle, member, bytes);
		bytes += member->size;
	}
	free(contents);
	return unwritten;
}

/* With no parent, in memory. */
static problem unpack_in(const char *parent, char **bundle)
{
	char folder[PATH_MAX];
	problem unusable = parent ? make_folder_in(parent, folder) : make_folder_in_memory(folder);

	if (unusable)
		return unusable;
	*bundle = format("%s/" DIGEST, folder);
	return unpack(*bundle);
}

static const char *users_cache(void)
{
	const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");

	if (cache && *cache == '/')
		return cache;
	return format("%s/.cache", home && *home == '/' ? home : "");
}

int main(int argc, char **argv)
{
	/* Root goes by no variable, as sudo may pass on the caller's. */
	bool root = geteuid() == 0;
	mode_t users_mask = umask(022);
	char *bundle;
	problem first = unpack_in(root ? "/var/cache" : users_cache(), &bundle);
	problem second = first ? unpack_in(root ? NULL : "/tmp", &bundle) : NULL;

	if (second)
		fail(format("has nowhere to unpack (%s; %s): %s", first, second,
			    root ? "mount a tmpfs on /var/cache with mode=755, or give it CAP_SYS_ADMIN" :
				   "set XDG_CACHE_HOME to a folder that only you can write"));
	umask(users_mask);
	start(bundle, true, argc, argv);
}
