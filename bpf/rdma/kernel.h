/* The fields of the RDMA modules that the programs read. BCC sees only the public headers, so the
 * private structs, and the programs that read them, are for libbpf alone. */
#pragma once
#include "../kernel.h"

#ifdef ENGINE_BCC

#include <linux/user_namespace.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_mad.h>

#define net_device___named net_device

#else

#define IB_MGMT_CLASS_CM 7
#define RDMA_NODE_IB_CA 1
#define IB_QP_STATE (1 << 0)
#define IB_QP_PORT (1 << 5)
#define IB_QP_AV (1 << 7)
#define IB_AH_GRH 1
#define RLIMIT_MEMLOCK 8
#define CAP_IPC_LOCK 14
#define EPERM 1
#define ENOMEM 12
#define MAX_ERRNO 4095

/* A field matches only if its kind does, so an enum cannot be declared as a number. */
enum ib_cm_state { IB_CM_IDLE };
enum ib_wc_status { IB_WC_SUCCESS };
enum rdma_cm_state { RDMA_CM_IDLE };
enum rdma_cm_event_type { RDMA_CM_EVENT_ADDR_RESOLVED };
enum rdma_ucm_port_space { RDMA_PS_IPOIB = 2 };
enum rdma_ah_attr_type { RDMA_AH_ATTR_TYPE_IB = 1 };
enum ib_gid_type { IB_GID_TYPE_IB };
enum ib_qp_state { IB_QPS_RESET };
enum ib_qp_type { IB_QPT_RC = 2, IB_QPT_UC, IB_QPT_XRC_INI = 9, IB_QPT_XRC_TGT };
enum ib_event_type {
	IB_EVENT_QP_FATAL = 1,
	IB_EVENT_QP_ACCESS_ERR = 3,
	IB_EVENT_PORT_ACTIVE = 9,
	IB_EVENT_PORT_ERR,
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ib_device { char name[64]; u8 node_type; };
struct ib_mad_hdr { u8 mgmt_class; };
struct ib_mad_agent { struct ib_device *device; u8 port_num; };
struct ib_mad_send_buf { void *mad; struct ib_mad_agent *mad_agent; int retries; };
struct ib_mad_send_wc { struct ib_mad_send_buf *send_buf; enum ib_wc_status status; };
struct ib_mad_recv_buf { void *mad; };
struct ib_mad_recv_wc { struct ib_mad_recv_buf recv_buf; };
struct ib_cm_id {
	void *cm_handler;
	struct ib_device *device;
	enum ib_cm_state state;
	u32 local_id;
	u32 remote_id;
};

struct ib_mad_send_wr_private { struct ib_mad_send_buf send_buf; };
struct ib_mad_port_private { struct ib_device *device; int port_num; };
struct ib_mad_qp_info { struct ib_mad_port_private *port_priv; };
struct cm_id_private { u32 remote_qpn; };

struct net_device___named { char name[16]; };
union ib_gid { u8 raw[16]; };
struct ib_gid_attr {
	struct net_device___named *ndev;
	struct ib_device *device;
	union ib_gid gid;
	enum ib_gid_type gid_type;
	u16 index;
	u32 port_num;
};
struct ib_gid_table_entry { struct ib_gid_attr attr; };
struct ib_gid_table { struct ib_gid_table_entry **data_vec; };
struct ib_gid_table___inline { struct ib_gid_table_entry *data_vec[1]; }; /* in Linux 7.3 */
struct sa_path_rec { union ib_gid dgid; union ib_gid sgid; u16 pkey; };
struct __kernel_sockaddr_storage { u16 ss_family; };
struct rdma_dev_addr { int bound_dev_if; struct net *net; const struct ib_gid_attr *sgid_attr; };
struct rdma_addr {
	struct __kernel_sockaddr_storage src_addr;
	struct __kernel_sockaddr_storage dst_addr;
	struct rdma_dev_addr dev_addr;
};
struct rdma_route { struct rdma_addr addr; struct sa_path_rec *path_rec; };
struct rdma_cm_id {
	struct ib_device *device;
	void *context;
	struct rdma_route route;
	enum rdma_ucm_port_space ps;
	enum ib_qp_type qp_type;
	u32 port_num;
};
struct rdma_cm_event { enum rdma_cm_event_type event; int status; };
struct rdma_restrack_entry { struct task_struct *task; const char *kern_name; };
struct rdma_id_private {
	struct rdma_cm_id id;
	void *bind_list;
	int internal_id;
	enum rdma_cm_state state;
	int backlog;
	union { struct ib_cm_id *ib; } cm_id;
	u32 seq_num;
	u32 qp_num;
	struct rdma_restrack_entry res;
};

struct ib_qp {
	struct ib_device *device;
	struct ib_qp *real_qp;
	const struct ib_gid_attr *av_sgid_attr;
	u32 qp_num;
	enum ib_qp_type qp_type;
	u32 port;
	struct rdma_restrack_entry res;
};
struct ib_global_route { union ib_gid dgid; u8 sgid_index; };
struct ib_ah_attr { u16 dlid; };
struct rdma_ah_attr {
	struct ib_global_route grh;
	u8 ah_flags;
	enum rdma_ah_attr_type type;
	struct ib_ah_attr ib;
};
struct ib_qp_attr {
	enum ib_qp_state qp_state;
	u32 dest_qp_num;
	struct rdma_ah_attr ah_attr;
	u32 port_num;
};
struct ib_qp_cap { u32 max_send_wr; u32 max_recv_wr; };
struct ib_qp_init_attr { struct ib_qp_cap cap; enum ib_qp_type qp_type; };
struct ib_event {
	struct ib_device *device;
	union { struct ib_qp *qp; u32 port_num; } element;
	enum ib_event_type event;
};

struct nvme_ctrl_ops { const char *name; };
struct nvmf_host { char nqn[1]; };
struct nvmf_ctrl_options { char *subsysnqn; struct nvmf_host *host; };
struct nvme_ctrl { const struct nvme_ctrl_ops *ops; struct nvmf_ctrl_options *opts; };
struct nvme_rdma_queue { void *ctrl; };
struct nvmet_sq { u16 qid; };
struct nvmet_req { struct nvmet_sq *sq; };
struct nvmet_alloc_ctrl_args { struct nvmet_sq *sq; char *subsysnqn; char *hostnqn; u16 status; };
struct nvmet_rdma_queue { struct rdma_cm_id *cm_id; struct nvmet_sq nvme_sq; };
struct rpcrdma_ep { struct rdma_cm_id *re_id; void *re_xprt; atomic_t re_force_disconnect; };
struct rpcrdma_xprt { struct rpcrdma_ep *rx_ep; };

#pragma clang attribute pop

#endif
