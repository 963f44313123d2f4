/* Where the one file unpacks its bundle: a folder that no other user can write. */
#pragma once
#include "start.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

/* What went wrong, or NULL. */
typedef const char *problem;

static problem failed(const char *path)
{
	return format("%s: %s", path, strerror(errno));
}

/* Whoever can write a folder above it could swap it. The path has no symbolic link. */
static problem check_owners(const char *path)
{
	struct stat status;

	if (lstat(path, &status))
		return failed(path);
	/* In a sticky folder such as /tmp, only its owner can move an entry. Root stays out even
	 * so: if a cleaner removed the bundle during a trace, anyone could take its name. */
	bool sticky = status.st_mode & S_ISVTX && geteuid() != 0;
	bool shared = status.st_mode & (S_IWGRP | S_IWOTH) && !sticky;
	if (shared || (status.st_uid != 0 && status.st_uid != geteuid()))
		return format("another user can write %s", path);
	return strcmp(path, "/") ? check_owners(dirname(format("%s", path))) : NULL;
}

/* Makes the folder if it is missing, but only inside one that is safe. Gives its real path. */
static problem make_safe_folder(const char *path, mode_t mode, char real[PATH_MAX])
{
	if (!realpath(path, real)) {
		if (errno != ENOENT)
			return failed(path);
		problem above = make_safe_folder(dirname(format("%s", path)), 0755, real);
		if (above)
			return above;
		if ((mkdir(path, mode) && errno != EEXIST) || !realpath(path, real))
			return failed(path);
	}
	return check_owners(real);
}

static problem make_folder_in(const char *parent, char real[PATH_MAX])
{
	struct stat status;
	struct statvfs volume;

	problem unsafe = make_safe_folder(format("%s/cmtrace-unpacked-%u", parent, geteuid()),
					  0700, real);
	if (unsafe)
		return unsafe;
	if (stat(real, &status) || statvfs(real, &volume))
		return failed(real);
	/* With the way in closed, the modes of what is inside do not matter. */
	if (status.st_mode & (S_IRWXG | S_IRWXO))
		return format("another user can enter %s", real);
	if (strpbrk(real, ":;$")) /* these mean something in ld.so's search path */
		return format("%s has one of :;$ in its name", real);
	return volume.f_flag & ST_NOEXEC ? format("%s is mounted noexec", real) : NULL;
}

/* A tmpfs that is mounted nowhere, and ends with the process: for a disk that is full or
 * read-only. sitecustomize.py keeps its descriptor from the commands that cmtrace starts. */
static problem make_folder_in_memory(char real[PATH_MAX])
{
	char pid[16] = "";
	int tmpfs = syscall(SYS_fsopen, "tmpfs", FSOPEN_CLOEXEC), root = -1;

	if (tmpfs < 0 || syscall(SYS_fsconfig, tmpfs, FSCONFIG_SET_STRING, "mode", "700", 0) ||
	    syscall(SYS_fsconfig, tmpfs, FSCONFIG_CMD_CREATE, NULL, NULL, 0) ||
	    (root = syscall(SYS_fsmount, tmpfs, FSMOUNT_CLOEXEC, 0)) < 0 ||
	    (root = fcntl(root, F_DUPFD, STDERR_FILENO + 1)) < 0)
		return failed("a tmpfs of its own");
	/* Not /proc/self, as the demo and BCC read the bundle from other processes. */
	if (readlink("/proc/self", pid, sizeof(pid) - 1) < 0)
		return failed("/proc/self");
	snprintf(real, PATH_MAX, "/proc/%s/fd/%d", pid, root);
	return NULL;
}
