/* What NVMe and NFS know of their connections that the connection manager does not. */
#pragma once
#include "ids.h"

#define NVME_STATUS_BITS 0x7ff
#define NVME_SC_CONNECT_INVALID_HOST 0x184

/* NFS connects in a worker, as NVMe may. Only the transport or the controller leads back from there
 * to the process that asked. */
INLINE void record_transport(enum site site, u64 transport)
{
	struct hook_record *record = error_of(transport) ? NULL : begin_record(site, 0);

	if (!record)
		return;
	record->context = transport;
	describe_caller(record);
	end_record(record);
}

/* The id may be another module's, in which case Python ignores this. */
INLINE void on_id_wanted(struct nvme_rdma_queue *queue)
{
	record_transport(AT_nvme_queue, (u64)READ(queue->ctrl));
}

/* The transport may be TCP's, in which case what is read does not lead back to it. */
INLINE void on_transport_given_up(enum site site, struct rpcrdma_xprt *transport)
{
	struct rpcrdma_ep *endpoint = READ(transport->rx_ep);

	if (READ(endpoint->re_xprt) != transport)
		return;
	/* Without that count it is an administrator's doing, or follows the timer's record. */
	if (site == AT_xprt_rdma_timer || READ(endpoint->re_force_disconnect.counter))
		record_id(site, (void *)READ(endpoint->re_id), true, 0); /* as it may be gone */
}

/* A target knows the id of the queue; a host is about to disconnect it in this thread. */
INLINE void record_refusal(enum site site, int status, const char *subsystem, const char *host,
			   struct rdma_id_private *id)
{
	struct hook_record *record = begin_record(site, status);

	if (!record)
		return;

	struct login_facts *facts = &record->of.login;
	bool of_host = (status & NVME_STATUS_BITS) == NVME_SC_CONNECT_INVALID_HOST;

	record->facts = FACTS_LOGIN;
	record->address = (u64)id;
	facts->serial = READ(id->seq_num);
	bpf_probe_read_kernel_str(facts->nqn, sizeof(facts->nqn), of_host ? host : subsystem);
	end_record(record);
}

INLINE void on_fabrics_connect_return(int status)
{
	struct nvme_ctrl *controller = close_call(AT_nvmf_connect);

	if (!controller || !status)
		return;

	const struct nvme_ctrl_ops *transport = READ(controller->ops);
	struct nvmf_ctrl_options *options = READ(controller->opts);
	struct nvmf_host *host = READ(options->host);
	const char *name = READ(transport->name);

	if (READ(name[0]) == 'r') /* "rdma", and not "tcp", "fc" or "loop" */
		record_refusal(AT_nvmf_connect, status, READ(options->subsysnqn), host->nqn, NULL);
}

/* Linux 6.14 gathered the function's arguments, and its status, in one struct. */
INLINE void on_alloc_ctrl_return(u16 status)
{
	struct open_call call = {};
	void *first = close_call_into(AT_nvmet_alloc_ctrl, &call);
	struct nvmet_alloc_ctrl_args *arguments = first;
	const char *subsystem = first, *host = (void *)call.more[0];
	struct nvmet_sq *sq;

	if (!first)
		return;
	if (FIELD_EXISTS(arguments->status)) {
		if (!FIELD_EXISTS(arguments->sq))
			return;
		status = READ(arguments->status);
		subsystem = READ(arguments->subsysnqn);
		host = READ(arguments->hostnqn);
		sq = READ(arguments->sq);
	} else {
		sq = READ(((struct nvmet_req *)call.more[1])->sq);
	}

	/* For another transport's queue this reads no id that Python knows. */
	struct nvmet_rdma_queue *queue = CONTAINER(sq, struct nvmet_rdma_queue, nvme_sq);

	if (status)
		record_refusal(AT_nvmet_alloc_ctrl, status, subsystem, host, (void *)READ(queue->cm_id));
}
