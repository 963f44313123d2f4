/* The fields of the RDMA modules that the programs read. BCC sees only the public headers, so the
 * private structs, and the programs that read them, are for libbpf alone. */
#pragma once
#include "../kernel.h"

#ifdef ENGINE_BCC

#include <rdma/ib_cm.h>
#include <rdma/ib_mad.h>

#else

#define IB_MGMT_CLASS_CM 7
#define RDMA_NODE_IB_CA 1

/* A field matches only if its kind does, so an enum cannot be declared as a number. */
enum ib_cm_state { IB_CM_IDLE };
enum ib_wc_status { IB_WC_SUCCESS };
enum rdma_cm_state { RDMA_CM_IDLE };
enum rdma_cm_event_type { RDMA_CM_EVENT_ADDR_RESOLVED };
enum rdma_ucm_port_space { RDMA_PS_IPOIB = 2 };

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
struct ib_gid_attr { struct net_device___named *ndev; };
union ib_gid { u8 raw[16]; };
struct sa_path_rec { union ib_gid dgid; union ib_gid sgid; u16 pkey; };
struct __kernel_sockaddr_storage { u16 ss_family; };
struct rdma_dev_addr { struct net *net; const struct ib_gid_attr *sgid_attr; };
struct rdma_addr {
	struct __kernel_sockaddr_storage src_addr;
	struct __kernel_sockaddr_storage dst_addr;
	struct rdma_dev_addr dev_addr;
};
struct rdma_route { struct rdma_addr addr; struct sa_path_rec *path_rec; };
struct rdma_cm_id {
	struct ib_device *device;
	struct rdma_route route;
	enum rdma_ucm_port_space ps;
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

#pragma clang attribute pop

#endif
