/* The connection manager's messages, as the MAD layer sends and receives them. */
#pragma once
#include "records.h"

INLINE void record_mad(enum site site, struct ib_mad_hdr *mad, struct ib_device *device, u8 port,
		      int retries, int status)
{
	if (READ(mad->mgmt_class) != IB_MGMT_CLASS_CM)
		return;

	struct hook_record *record = begin_record(site, status);

	if (!record)
		return;
	describe_device(record, device);
	record->port_number = port;
	record->retries = retries;
	record->facts = FACTS_MAD;
	bpf_probe_read_kernel(record->of.mad, sizeof(record->of.mad), mad);
	end_record(record);
}

INLINE void record_send(enum site site, struct ib_mad_send_buf *buffer, int status)
{
	struct ib_mad_agent *agent = READ(buffer->mad_agent);

	record_mad(site, READ(buffer->mad), READ(agent->device), READ(agent->port_num),
		  READ(buffer->retries), status);
}

/* Until the buffer has been posted, its `retries` is the most that are allowed. */
INLINE void on_mad_posted(struct ib_mad_send_buf *buffer)
{
	struct ib_mad_agent *agent = READ(buffer->mad_agent);

	record_mad(AT_mad_sent, READ(buffer->mad), READ(agent->device), READ(agent->port_num), 0, 0);
}

INLINE void on_send_callback(struct ib_mad_send_wc *completion)
{
	int status = READ(completion->status);

	if (status != IB_WC_SUCCESS || kind_wanted(KIND_CALL))
		record_send(AT_cm_send_handler, READ(completion->send_buf), status);
}

INLINE void on_receive_callback(struct ib_mad_agent *agent, struct ib_mad_recv_wc *completion)
{
	record_mad(AT_cm_recv_handler, (void *)READ(completion->recv_buf.mad), READ(agent->device),
		  READ(agent->port_num), 0, 0);
}

#ifndef ENGINE_BCC

INLINE void on_mad_sent(struct ib_mad_send_wr_private *request)
{
	record_send(AT_mad_sent, &request->send_buf, 0);
}

INLINE void on_mad_received(struct ib_mad_qp_info *qp, struct ib_mad_hdr *mad)
{
	struct ib_mad_port_private *port = READ(qp->port_priv);

	record_mad(AT_mad_received, mad, READ(port->device), READ(port->port_num), 0, 0);
}

#endif
