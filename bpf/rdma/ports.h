/* Ports that go down or come up, and GIDs that leave or join their tables. */
#pragma once
#include "records.h"

INLINE void on_device_event(struct ib_event *event)
{
	u32 kind = READ(event->event);

	if (kind != IB_EVENT_PORT_ERR && kind != IB_EVENT_PORT_ACTIVE)
		return;

	struct hook_record *record = begin_record(AT_ib_dispatch_event, kind == IB_EVENT_PORT_ERR);

	if (!record)
		return;
	describe_device(record, READ(event->device));
	record->port_number = READ(event->element.port_num);
	end_record(record);
}

#ifndef ENGINE_BCC

INLINE void record_gid(enum site site, struct ib_gid_attr *entry)
{
	struct hook_record *record = begin_record(site, 0);

	if (!record)
		return;
	record->facts = FACTS_GID;
	record->port_number = READ(entry->port_num);
	describe_device(record, READ(entry->device));
	describe_gid(&record->of.gid, entry);
	end_record(record);
}

INLINE void on_gid_deletion(struct ib_gid_table *table, u32 index)
{
	struct ib_gid_table_entry **entries = READ(table->data_vec);
	struct ib_gid_table_entry *entry = READ(entries[index]);

	record_gid(AT_del_gid, &entry->attr);
}

#endif
