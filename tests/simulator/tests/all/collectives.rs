//! What NCCL's collectives compute, when they run, and the mistakes that they refuse.

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, result};
use serde_json::{Value, json};

use crate::ranks::{
    BFLOAT16, FLOAT32, INT32, INVALID_ARGUMENT, INVALID_USAGE, Job, Rank, SUCCESS, SUM, UINT8, all_reduce,
    assert_refused, signal, wait_for, wait_until,
};
use crate::rig::module;

fn logged(event: &str) -> Vec<Value> {
    let log = std::fs::read_to_string("log").unwrap();
    let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let events = whole_lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|line| line["event"] == event).collect()
}

#[track_caller]
fn assert_each_says(stderrs: &[String], causes: &[&str]) {
    for stderr in stderrs {
        assert!(causes.iter().all(|cause| stderr.contains(cause)), "expected {causes:?}, got {stderr}");
    }
}

#[test]
fn collectives_give_right_results_in_place_and_out_of_place() {
    for ranks in 1..=4 {
        Job::new(ranks).run(|rank| {
            // No number of ranks but 1 divides the count.
            const COUNT: usize = 1001;
            let floats = |number: usize| (0..COUNT).map(move |index| (index * (number + 1)) as f32);
            let bytes = |number: usize| (0..COUNT).map(move |index| (index + 50 * number) as u8);
            let own_bytes: Vec<_> = bytes(rank.number).collect();
            for is_in_place in [false, true] {
                let send = rank.upload(&floats(rank.number).collect::<Vec<_>>());
                let sums = if is_in_place { send } else { rank.allocate(4 * COUNT) };
                assert_eq!(rank.sum(send, sums, COUNT, FLOAT32), SUCCESS);

                let gathered = rank.allocate(ranks * COUNT);
                let send =
                    if is_in_place { gathered + (rank.number * COUNT) as u64 } else { rank.allocate(COUNT) };
                rank.write(send, &own_bytes);
                assert_eq!(rank.gather(send, gathered, COUNT, UINT8), SUCCESS);

                let root = ranks - 1;
                let send = if rank.number == root { rank.upload(&own_bytes) } else { rank.allocate(COUNT) };
                let copy = if is_in_place { send } else { rank.allocate(COUNT) };
                assert_eq!(rank.broadcast(send, copy, COUNT, root as i32), SUCCESS);

                let factor = (1..=ranks).sum::<usize>() as f32;
                assert!(
                    rank.download::<f32>(sums, COUNT).into_iter().eq(floats(0).map(|value| value * factor))
                );
                assert!(
                    rank.download::<u8>(gathered, ranks * COUNT).into_iter().eq((0..ranks).flat_map(bytes))
                );
                assert!(rank.download::<u8>(copy, COUNT).into_iter().eq(bytes(root)));
            }
            assert_eq!(rank.async_error(), SUCCESS);
        });
    }
}

#[test]
fn a_sum_rounds_at_each_step_in_an_order_that_varies_along_the_buffer() {
    Job::new(3).run(|rank| {
        let bfloat16 = |value: f32| (value.to_bits() >> 16) as u16;
        // In bfloat16, 256 + 1 rounds to 256. Only the chunk that adds the ones first reaches 258.
        let values = rank.upload(&[bfloat16([256.0, 1.0, 1.0][rank.number]); 6]);
        assert_eq!(rank.sum(values, values, 6, BFLOAT16), SUCCESS);
        assert_eq!(rank.download::<u16>(values, 6), [258.0, 258.0, 256.0, 256.0, 256.0, 256.0].map(bfloat16));
    });
}

#[test]
fn a_graph_replays_its_collectives_and_the_log_times_them() {
    Job::new(2).set_all("GPUSIM_LOG", "log").set_all("GPUSIM_NCCL_MICROSECONDS", "10").run(|rank| {
        // 1,900 bytes take 80 ns at 190 Gb/s.
        const COUNT: usize = 475;
        let values = rank.allocate(4 * COUNT);
        let gathered = rank.allocate(8 * COUNT);
        let graph = rank.capture(|| {
            assert_eq!(rank.sum(values, values, COUNT, FLOAT32), SUCCESS);
            assert_eq!(rank.gather(values, gathered, COUNT, FLOAT32), SUCCESS);
        });
        for value in [1.0f32, 5.0] {
            rank.write(values, &[value; COUNT]);
            graph.launch().unwrap();
            assert_eq!(rank.download::<f32>(gathered, 2 * COUNT), [2.0 * value; 2 * COUNT]);
        }
        rank.meet("replayed");
        let mut events = logged("collective");
        for event in &mut events {
            let end = event.as_object_mut().unwrap().remove("ends_at").unwrap();
            assert!(end.as_u64().unwrap() > 10_080);
        }
        for kind in ["all_reduce", "all_gather"] {
            let expected =
                json!({"event": "collective", "kind": kind, "bytes": 1900, "in_graph": true, "nanoseconds": 10_080});
            assert_eq!(events.iter().filter(|&event| *event == expected).count(), 4, "{events:?}");
        }
    });
}

#[test]
fn a_rank_that_only_queues_runs_as_far_as_its_peer_needs_even_during_a_capture() {
    Job::new(2).set(1, "GPUSIM_LOG", "log").run(|rank| {
        if rank.number == 0 {
            wait_for("capturing");
            assert_eq!(rank.sum_of(1.0), 3.0);
            assert_eq!(rank.sum_of(1.0), 4.0);
            wait_for("checked");
            assert_eq!(rank.sum_of(1.0), 5.0);
            return;
        }
        let sums = [2.0, 3.0, 4.0].map(|value| rank.queue_sum(value));
        rank.capture(|| {
            signal("capturing");
            wait_until(|| logged("collective").len() == 2);
        });
        assert_eq!(logged("copy").len(), 2, "the upload for the third sum has run");
        signal("checked");
        assert_eq!(sums.map(|sum| rank.download::<f32>(sum, 1)[0]), [3.0, 4.0, 5.0]);
    });
}

#[test]
fn a_collective_runs_when_it_is_queued_after_its_peer_has_entered() {
    Job::new(2).run(|rank| {
        if rank.number == 0 {
            let sum = rank.queue_sum(1.0);
            // The first query only answers. The second enters the collective.
            for _ in 0..2 {
                // SAFETY: the stream is live.
                unsafe { sys::cuStreamQuery(rank.stream.cu_stream()) }.result().unwrap_err();
            }
            signal("entered");
            assert_eq!(rank.download::<f32>(sum, 1), [3.0]);
        } else {
            wait_for("entered");
            rank.queue_sum(2.0);
        }
        rank.meet("summed");
    });
}

#[test]
fn collectives_on_two_streams_run_in_the_order_of_their_calls() {
    Job::new(2).run(|rank| {
        let second = rank.upload(&[5.0f32]);
        rank.stream.synchronize().unwrap();
        let first = rank.queue_sum(1.0);
        let stream = if rank.number == 0 { rank.stream.clone() } else { rank.context.new_stream().unwrap() };
        assert_eq!(all_reduce(second, second, 1, FLOAT32, SUM, rank.handle, stream.cu_stream()), SUCCESS);
        stream.synchronize().unwrap();
        assert_eq!([first, second].map(|sum| rank.download::<f32>(sum, 1)[0]), [2.0, 10.0]);
    });
}

/// The last of three ranks makes other calls than the rest, and all three must hear of both.
fn assert_disagreement(causes: [&str; 2], calls: impl FnOnce(&Rank, u64, bool)) {
    let stderrs = Job::new(3).run(|rank| {
        calls(rank, rank.upload(&[0u8; 64]), rank.number == 2);
        rank.meet("queued");
        assert_eq!(rank.stream.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_LAUNCH_FAILED);
        assert_refused(rank.async_error(), INVALID_USAGE, "disagree on collective 1");
    });
    assert_each_says(&stderrs, &causes);
}

#[test]
fn ranks_that_disagree_on_the_order_all_fail() {
    assert_disagreement(["calls ncclAllReduce", "rank 2 calls ncclBroadcast"], |rank, buffer, differs| {
        for is_sum in [!differs, differs] {
            let status = if is_sum {
                rank.sum(buffer, buffer, 4, FLOAT32)
            } else {
                rank.broadcast(buffer, buffer, 4, 0)
            };
            assert_eq!(status, SUCCESS);
        }
    });
}

#[test]
fn ranks_that_disagree_on_the_count_type_root_or_capture_all_fail() {
    assert_disagreement(["of 4 ncclFloat32", "of 5 ncclFloat32"], |rank, buffer, differs| {
        assert_eq!(rank.sum(buffer, buffer, if differs { 5 } else { 4 }, FLOAT32), SUCCESS);
    });
    assert_disagreement(["of 1 ncclFloat32", "of 1 ncclInt32"], |rank, buffer, differs| {
        assert_eq!(rank.gather(buffer, buffer + 4, 1, if differs { INT32 } else { FLOAT32 }), SUCCESS);
    });
    assert_disagreement(["from rank 0", "from rank 1"], |rank, buffer, differs| {
        assert_eq!(rank.broadcast(buffer, buffer, 4, differs.into()), SUCCESS);
    });
    assert_disagreement(["calls ncclAllReduce", "ncclFloat32 in a graph"], |rank, buffer, differs| {
        let sum = || assert_eq!(rank.sum(buffer, buffer, 4, FLOAT32), SUCCESS);
        if differs { rank.capture(sum).launch().unwrap() } else { sum() }
    });
}

#[test]
fn bad_arguments_are_refused_at_the_call() {
    let stderrs = Job::new(2).run(|rank| {
        let buffer = rank.upload(&[0u8; 64]);
        let refused = |status, cause| assert_refused(status, INVALID_ARGUMENT, cause);
        refused(rank.sum(buffer, buffer, 17, FLOAT32), "the send buffer: out of bounds");
        refused(rank.gather(buffer, rank.allocate(127), 64, UINT8), "the receive buffer: out of bounds");
        refused(rank.sum(buffer + 2, buffer + 2, 1, FLOAT32), "misaligned");
        refused(rank.sum(buffer, buffer + 4, 2, FLOAT32), "overlap");
        let peers_part = buffer + 8 * (1 - rank.number as u64);
        refused(rank.gather(peers_part, buffer, 8, UINT8), "overlap");
        // SAFETY: the memory is never touched.
        let pinned = unsafe { result::malloc_host(4, 0) }.unwrap();
        refused(rank.sum(pinned as u64, buffer, 1, FLOAT32), "is not device memory");
        refused(rank.sum([0f32].as_ptr() as u64, buffer, 1, FLOAT32), "the send buffer");
        refused(rank.sum(buffer, buffer, 1, INT32), "a sum of ncclInt32 is not simulated");
        refused(rank.gather(buffer, buffer + 32, 1, 12), "not an ncclDataType_t");
        refused(
            all_reduce(buffer, buffer, 1, FLOAT32, 2, rank.handle, rank.stream.cu_stream()),
            "only ncclSum",
        );
        refused(rank.broadcast(buffer, buffer, 1, 2), "no root 2");
        let _other = CudaContext::new(3).unwrap();
        assert_refused(rank.sum(buffer, buffer, 1, FLOAT32), INVALID_USAGE, "is not current");
    });
    assert_each_says(&stderrs, &["GPU simulator: ncclBroadcast: ncclInvalidArgument: there is no root 2"]);
}

#[test]
fn an_unwritten_or_freed_buffer_fails_when_the_collective_runs() {
    let stderrs = Job::new(1).run(|rank| {
        let buffer = rank.allocate(8);
        rank.write(buffer, &[1.0f32]);
        assert_eq!(rank.sum(buffer, buffer, 2, FLOAT32), SUCCESS);
        assert_eq!(rank.stream.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_LAUNCH_FAILED);
    });
    assert_each_says(&stderrs, &["nothing wrote byte 4 of the send buffer"]);
    let stderrs = Job::new(1).run(|rank| {
        let send = rank.upload(&[1.0f32]);
        let sums = rank.allocate(4);
        let graph = rank.capture(|| assert_eq!(rank.sum(send, sums, 1, FLOAT32), SUCCESS));
        // SAFETY: the simulator catches the use after this.
        unsafe { result::free_sync(sums) }.unwrap();
        graph.launch().unwrap();
        assert_eq!(rank.stream.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    });
    assert_each_says(&stderrs, &["is in freed memory"]);
}

#[test]
fn a_dependent_launch_cannot_follow_a_collective() {
    let stderrs = Job::new(1).run(|rank| {
        let ptx = module("") + "\0";
        // SAFETY: the text ends with a zero.
        let module = unsafe { result::module::load_data(ptx.as_ptr().cast()) }.unwrap();
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(module, c"test".into()) }.unwrap();
        // SAFETY: every pointer outlives the call, and zeros are a valid attribute and configuration.
        let launch = |is_dependent: bool| unsafe {
            let mut attribute: sys::CUlaunchAttribute = std::mem::zeroed();
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = is_dependent.into();
            let config = sys::CUlaunchConfig {
                gridDimX: 1,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: 1,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: rank.stream.cu_stream(),
                attrs: &raw mut attribute,
                numAttrs: 1,
            };
            let mut pointer = 0u64;
            let mut arguments = [(&raw mut pointer).cast()];
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), std::ptr::null_mut())
        };
        let sum = rank.upload(&[1.0f32]);
        for is_captured in [false, true] {
            if is_captured {
                rank.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            }
            assert_eq!(rank.sum(sum, sum, 1, FLOAT32), SUCCESS);
            assert_eq!(launch(false), CUresult::CUDA_SUCCESS);
            assert_eq!(launch(true), CUresult::CUDA_SUCCESS);
            assert_eq!(rank.sum(sum, sum, 1, FLOAT32), SUCCESS);
            assert_eq!(launch(true), CUresult::CUDA_ERROR_NOT_SUPPORTED);
        }
    });
    assert_each_says(&stderrs, &["a dependent launch cannot follow a collective"]);
}

#[test]
fn injected_corruption_starts_at_the_nth_all_reduce_of_one_process() {
    Job::new(2).set(1, "GPUSIM_NCCL_CORRUPT", "2").run(|rank| {
        let sums = [1.0; 3].map(|value| rank.sum_of(value));
        assert_eq!(sums, [[2.0, 2.0, 2.0], [2.0, 3.0, 3.0]][rank.number]);
    });
}
