//! Each machine's file in `configs` is valid, and its plan fits that machine.

use std::path::Path;

use gptoss::settings::{Environment, Settings};
use gptoss_engine::backend::{Backend, CudaBackend, Memory};
use gptoss_engine::checkpoint::{Config, Published};
use gptoss_engine::options::{CpuPath, DeviceKind, Options, Share};
use gptoss_engine::plan::MemoryPlan;
use gptoss_kernels::cuda::Gpu;
use gptoss_kernels::{KvDtype, PAGE_TOKENS};

/// A GPU as its driver describes it. Only a GB10, which is SM 12.1, shares the host's memory.
fn gpu(name: &str, sm: u32, sm_count: usize, memory_mib: u64) -> Gpu {
    let integrated = sm == 121;
    Gpu {
        index: 0,
        name: name.into(),
        sm,
        sm_count,
        memory: memory_mib << 20,
        integrated,
        pageable_access: integrated,
        driver_version: 13_000,
    }
}

/// Checks the settings in `file`, and the plan that they give on a machine with `gpu`.
fn plan(file: &str, model: Published, gpu: Option<Gpu>, available_gib: u64) -> MemoryPlan {
    let plan = plan_share(file, model, gpu, available_gib, Share::WHOLE);
    plan.check().unwrap();
    plan
}

fn plan_share(
    file: &str,
    model: Published,
    gpu: Option<Gpu>,
    available_gib: u64,
    share: Share,
) -> MemoryPlan {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs").join(file);
    let environment: Environment = [("HOME", "/home/someone")].into_iter().collect();
    let settings = Settings::load(Some(&path), &environment, &[]).unwrap();
    let name = if model == Published::GptOss20b { "gpt-oss-20b" } else { "gpt-oss-120b" };
    assert!(format!("{:?}", settings.model.name).contains(name), "{file}");
    let options = Options { share, ..settings.engine_options(None).unwrap() };
    assert_eq!(options.device, Some(if gpu.is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu }));
    let (backend, default_reserve) = match gpu {
        None => (Backend::Cpu { path: CpuPath::Avx2, threads: 1 }, (24 << 30) / 10),
        Some(gpu) => {
            let mut cuda = CudaBackend::new(gpu, &options.gpu).unwrap();
            cuda.alike_gpus = options.parallel.gpus;
            (Backend::Cuda(cuda.clone()), cuda.default_reserve())
        }
    };
    let Config { shape, context, .. } = Config::parse(&model.config()).unwrap();
    let memory = Memory { available: available_gib << 30, default_reserve };
    let plan = MemoryPlan::within(&shape, context, &options, backend, memory, Vec::new()).unwrap();
    println!("{file}\n{plan}");
    plan
}

#[test]
fn a_spark_with_only_102_gib_available_holds_five_contexts() {
    let gb10 = gpu("GB10", 121, 48, 122_570);
    let capacity = plan("dgx-spark.toml", Published::GptOss120b, Some(gb10), 102).capacity();
    assert_eq!(capacity.cache.dtype, KvDtype::Bf16);
    assert_eq!(capacity.cache.full_pages * PAGE_TOKENS, 700_032);
}

#[test]
fn a_24_gb_card_holds_the_full_context() {
    let card = gpu("a 24 GB card", 89, 128, 22_888);
    let plan = plan("gpu-24gb.toml", Published::GptOss20b, Some(card), 21);
    assert_eq!(plan.capacity().context, 131_072);
}

#[test]
fn two_48_gb_cards_hold_120b_with_four_contexts_and_one_names_the_setting() {
    // An L40S reports the least of these cards, and the driver's own context takes some of that.
    let card = gpu("a 48 GB card", 89, 142, 46_068);
    let plan =
        |share| plan_share("two-cards-48gb.toml", Published::GptOss120b, Some(card.clone()), 44, share);
    for plan in Share::all(2).map(plan) {
        plan.check().unwrap();
        assert_eq!(plan.capacity().context, 131_072);
        assert_eq!(plan.capacity().cache.full_pages * PAGE_TOKENS, 4 * 131_072);
    }
    let refusal = plan(Share::WHOLE).check().unwrap_err().to_string();
    assert!(refusal.contains("parallel.gpus = 2"), "{refusal}");
}

#[test]
fn a_cpu_with_24_gb_holds_four_contexts() {
    let capacity = plan("cpu.toml", Published::GptOss20b, None, 20).capacity();
    assert_eq!(capacity.cache.full_pages * PAGE_TOKENS, 4 * capacity.context);
}

#[test]
fn a_spark_with_only_102_gib_available_holds_20b_beside_120b() {
    let gb10 = gpu("GB10", 121, 48, 122_570);
    let reserve = CudaBackend::new(gb10.clone(), &Default::default()).unwrap().default_reserve();
    let large = plan("pair-120b.toml", Published::GptOss120b, Some(gb10.clone()), 102);
    let small = plan("pair-20b.toml", Published::GptOss20b, Some(gb10), 102);
    assert_eq!([large.capacity().context, small.capacity().context], [131_072; 2]);
    assert!(large.total_bytes() + small.total_bytes() + reserve <= 102 << 30);
}
