//! Making and ending NCCL communicators, what they say of their links, and peers that are lost or silent.

use cudarc::driver::sys::{self, CUresult};

use crate::ranks::{
    FLOAT32, INVALID_ARGUMENT, INVALID_USAGE, Job, REMOTE_ERROR, SUCCESS, UINT8, assert_refused, destroy,
    error_string, get_version, signal, wait_for, wait_until,
};

#[test]
fn the_version_can_be_changed() {
    Job::new(2).set(1, "GPUSIM_NCCL_VERSION", "21800").run_unjoined(|rank| {
        let mut version = 0;
        assert_eq!(get_version(&mut version), SUCCESS);
        assert_eq!(version, [23207, 21800][rank.number]);
    });
}

#[test]
fn two_ranks_may_use_the_same_device_only_on_different_hosts() {
    let on_device_0 = || Job::new(2).set_all("TEST_DEVICE", "0");
    on_device_0().run_unjoined(|mut rank| {
        assert_refused(rank.join(rank.number, 2), INVALID_USAGE, "ranks 0 and 1 are both on device 0");
    });
    for (name, value) in [("NCCL_HOSTID", "other"), ("GPUSIM_NCCL_ADDRESS", "127.0.0.2")] {
        on_device_0().set(0, name, value).run(|rank| assert_eq!(rank.sum_of(1.0), 2.0));
    }
}

#[test]
fn ranks_must_be_distinct_in_range_and_agreed_on_their_number() {
    Job::new(2).run_unjoined(|mut rank| {
        assert_refused(rank.join(1, 2), INVALID_USAGE, "rank 1 has joined twice");
    });
    Job::new(1).run_unjoined(|mut rank| {
        assert_refused(rank.join(2, 2), INVALID_ARGUMENT, "no rank 2 among 2");
    });
    Job::new(2).run_unjoined(|mut rank| {
        assert_refused(rank.join(rank.number, 2 + rank.number), INVALID_USAGE, "rank 1 expects 3");
    });
}

#[test]
fn destroying_finishes_queued_collectives_and_must_follow_their_graphs() {
    Job::new(2).run(|rank| {
        let sum = rank.queue_sum(1.0);
        let graph = rank.capture(|| assert_eq!(rank.sum(sum, sum, 1, FLOAT32), SUCCESS));
        assert_refused(destroy(rank.handle), INVALID_USAGE, "a graph still holds");
        graph.launch().unwrap();
        drop(graph);
        assert_eq!(destroy(rank.handle), SUCCESS);
        assert_eq!(rank.download::<f32>(sum, 1), [4.0]);
        assert_refused(rank.sum(sum, sum, 1, FLOAT32), INVALID_ARGUMENT, "was destroyed");
    });
}

#[test]
fn a_lost_peer_leaves_wrong_data_and_only_an_asynchronous_error() {
    // The hub is lost with rank 0, and outlives rank 2.
    for lost in [0, 2] {
        Job::new(3).run(|rank| {
            assert_eq!(rank.sum_of(1.0), 3.0);
            if rank.number == lost {
                return;
            }
            assert_eq!(rank.async_error(), SUCCESS);
            assert_eq!(rank.sum_of(5.0), 5.0);
            assert_refused(rank.async_error(), REMOTE_ERROR, "connection has closed");
            assert!(error_string(REMOTE_ERROR).starts_with("remote process"));
            let gathered = rank.allocate(3);
            assert_eq!(rank.gather(rank.upload(&[7u8]), gathered, 1, UINT8), SUCCESS);
            let mut expected = [0; 3];
            expected[rank.number] = 7;
            assert_eq!(rank.download::<u8>(gathered, 3), expected);
        });
    }
}

#[test]
fn a_silent_peer_keeps_a_collective_unfinished_without_an_error() {
    Job::new(2).run(|rank| {
        if rank.number == 1 {
            wait_for("queried");
            assert_eq!(rank.sum_of(1.0), 2.0);
            return;
        }
        let sum = rank.queue_sum(1.0);
        for _ in 0..100 {
            // SAFETY: the stream is live.
            let answer = unsafe { sys::cuStreamQuery(rank.stream.cu_stream()) };
            assert_eq!(answer, CUresult::CUDA_ERROR_NOT_READY);
        }
        assert_eq!(rank.async_error(), SUCCESS);
        signal("queried");
        assert_eq!(rank.download::<f32>(sum, 1), [2.0]);
    });
}

#[test]
fn a_process_can_ask_for_errors_and_exit_while_a_thread_waits_in_a_collective() {
    Job::new(3).set(1, "GPUSIM_LOG", "log").run(|rank| {
        if rank.number != 1 {
            // The others join no collective. Rank 1's exit releases its lock on the file.
            wait_for("locked");
            std::fs::File::open("lock").unwrap().lock().unwrap();
            return;
        }
        let lock = std::fs::File::create("lock").unwrap();
        lock.lock().unwrap();
        std::mem::forget(lock);
        signal("locked");
        rank.queue_sum(1.0);
        let stream = rank.stream.clone();
        std::thread::spawn(move || stream.synchronize());
        // The log has the copy once the thread holds the driver's lock, which it keeps into the collective.
        wait_until(|| std::fs::read_to_string("log").unwrap().contains("\"copy\""));
        assert_eq!(rank.async_error(), SUCCESS);
    });
}

#[test]
fn the_first_collective_names_the_transports() {
    for (name, value, network) in
        [("NCCL_IB_DISABLE", "0", "IB"), ("NCCL_IB_DISABLE", "1", "Socket"), ("NCCL_NET", "Socket", "Socket")]
    {
        let job = Job::new(3).set_all("NCCL_DEBUG", "INFO").set_all("NCCL_DEBUG_FILE", "debug");
        job.set_all(name, value).set(2, "NCCL_HOSTID", "other").set(2, "TEST_DEVICE", "0").run(|rank| {
            assert!(!std::fs::exists("debug").unwrap());
            rank.meet("joined");
            rank.sum_of(1.0);
            rank.sum_of(1.0);
            let debug = std::fs::read_to_string("debug").unwrap();
            let process = format!(":{}:", std::process::id());
            let own = debug.lines().filter(|line| line.contains(&process));
            let lines: Vec<_> = own.map(|line| line.split_once(' ').unwrap().1).collect();
            let line = |device: u32, link: &str| {
                format!(
                    "[{device}] NCCL INFO Channel 00/0 : {}",
                    link.replace("NET", &format!("NET/{network}/0"))
                )
            };
            let expected = [
                vec![line(0, "2[0] -> 0[0] [receive] via NET"), line(0, "0[0] -> 1[1] via P2P/CUMEM")],
                vec![line(1, "1[1] -> 2[0] [send] via NET")],
                vec![line(0, "1[1] -> 2[0] [receive] via NET"), line(0, "2[0] -> 0[0] [send] via NET")],
            ];
            assert_eq!(lines, expected[rank.number]);
        });
    }
}
