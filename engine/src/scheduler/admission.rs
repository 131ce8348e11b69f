//! Admission: moves sequences from the waiting queue to the running list, while there are places and pages.
//!
//! The tenant with the fewest places goes first, and takes a place and pages at once from one that holds more.
//!
//! A sequence is admitted when the tokens that it has now fit the KV cache. Its `max_tokens` is not reserved, so
//! pages can run out later, which `preemption` handles.

use std::cmp::Reverse;

use gptoss_kernels::PAGE_TOKENS;

use super::disk_reads;
use super::holdings::{Holdings, victims_for_pages};
use super::preemption::preempt;
use super::prefix_sharing::{self, Leader};
use super::state::SchedulerState;
use crate::kv_cache::PrefixMatch;
use crate::sequence::{SequenceId, State, Tenant, memory};

/// How many lines to try, and how far down each, for a sequence that fits when the first does not.
const LOOK_AHEAD: usize = 8;
/// After being passed this often, a sequence holds up every tenant that runs, until there is room for it.
const MAX_TIMES_PASSED: usize = 64;

/// A sequence that can be admitted, and those that must be preempted first.
struct Admission {
    id: SequenceId,
    victims: Vec<SequenceId>,
}

pub fn admit(state: &mut SchedulerState, max_running: usize) {
    start_readers(state);
    start_followers(state);

    // Only an arrival or a departure can change the outcome, and searching the cache for a long prompt takes time.
    if !state.may_admit {
        return;
    }
    state.may_admit = false;
    // These wait for the next step, since the batch in flight may still be sampling for their preempted sequences.
    let mut displaced = Vec::new();
    while state.running.len() > max_running
        && let Some(victim) = Holdings::of_places(state).first_to_give_way()
    {
        displace(state, victim, &mut displaced);
    }
    while let Some(Admission { id, victims }) = next_admission(state, max_running, &displaced) {
        for victim in victims {
            displace(state, victim, &mut displaced);
        }
        state.move_to_running(id);
        if start(state, id) == Start::NoPages {
            break;
        }
    }
}

fn displace(state: &mut SchedulerState, victim: SequenceId, displaced: &mut Vec<Tenant>) {
    displaced.push(state.sequences[victim].tenant);
    state.totals.preempted += 1;
    preempt(state, victim);
}

/// Starts each sequence whose read from disk has ended.
fn start_readers(state: &mut SchedulerState) {
    let has_read = |&id: &SequenceId| matches!(&state.sequences[id].state, State::Reading(_, reading) if reading.is_done());
    for id in Vec::from_iter(state.running.iter().copied().filter(has_read)) {
        if let State::Reading(table, _) = std::mem::replace(&mut state.sequences[id].state, State::Paused) {
            state.kv_cache.release(table, &[]);
            let prefix = state.find_prefix(id);
            run_from(state, id, prefix);
        }
    }
}

/// Starts each follower that has nothing more to gain from its leader.
fn start_followers(state: &mut SchedulerState) {
    for id in state.running.clone() {
        if prefix_sharing::is_done_following(&state.sequences, id) {
            start(state, id);
        }
    }
}

/// The first sequence near the front of the queue that there is room for. Those before it count as passed.
fn next_admission(state: &mut SchedulerState, max_running: usize, displaced: &[Tenant]) -> Option<Admission> {
    let places = Holdings::of_places(state);
    let mut tenants: Vec<Tenant> =
        state.waiting.tenants().filter(|tenant| !displaced.contains(tenant)).collect();
    // The sort is stable, so tenants with equally many places take turns.
    tenants.sort_by_cached_key(|&tenant| (Reverse(tenant.priority), places.amount(tenant)));

    let mut passed = Vec::new();
    let mut is_held_up = false;
    for tenant in tenants.into_iter().take(LOOK_AHEAD) {
        if is_held_up && places.amount(tenant) > 0 {
            continue;
        }
        // If this tenant can take no place, then neither can those after it.
        let gives_place =
            if state.running.len() < max_running { None } else { Some(places.victim_for(tenant, 1)?) };
        let candidates: Vec<SequenceId> = state.waiting.line(tenant).take(LOOK_AHEAD).collect();
        for id in candidates {
            if !materialize(state, id) {
                continue;
            }
            if let Some(victims) = victims_to_fit(state, id, gives_place)
                && state.sequences.job_of(id).slot.begin()
            {
                count_as_passed(state, &passed);
                return Some(Admission { id, victims });
            }
            if matches!(state.sequences[id].state, State::Waiting { times_passed: MAX_TIMES_PASSED.. }) {
                is_held_up = true;
                break;
            }
            passed.push(id);
        }
    }
    None
}

/// Builds what a sequence needs in order to run, unless that is done. False if its tenant may hold no more memory.
fn materialize(state: &mut SchedulerState, id: SequenceId) -> bool {
    if state.sequences[id].is_materialized() {
        return true;
    }
    let job = state.sequences.job_of(id);
    let bytes = memory::choice_bytes(&job.request);
    let reservation = job.slot.choice_reservation(&job.request);
    if reservation.grow_for_choice(bytes).is_err() {
        if state.has_materialized_sequence(job.tenant) {
            // Memory may come free without a departure, since the server charges the same budget.
            state.may_admit = true;
            return false;
        }
        // No sequence of the tenant would ever end and make room.
        reservation.force(bytes);
    }
    let (sequence, job) = state.sequences.get_with_job(id).expect("only live sequences wait");
    sequence.materialize(job, reservation);
    true
}

/// Those that must be preempted for a sequence to have its pages, after `gives_place`. `None` if it has to wait.
fn victims_to_fit(
    state: &SchedulerState,
    id: SequenceId,
    gives_place: Option<SequenceId>,
) -> Option<Vec<SequenceId>> {
    // With nothing running no page will ever be freed, so the sequence had better try.
    if state.running.is_empty() {
        return Some(Vec::new());
    }
    let owed: usize = state.running.iter().map(|&id| state.sequences[id].pages_owed()).sum();
    let needed = pages_needed(state, id);
    let missing = (needed + owed).saturating_sub(state.kv_cache.available_pages());
    // It weighs in with all its pages, since those that it would share with a victim become its own.
    let sequence = &state.sequences[id];
    let weight = (sequence.tokens.len() + 1).div_ceil(PAGE_TOKENS);
    victims_for_pages(state, sequence.tenant, weight, missing, gives_place)
}

fn count_as_passed(state: &mut SchedulerState, passed: &[SequenceId]) {
    for &id in passed {
        if let State::Waiting { times_passed } = &mut state.sequences[id].state {
            *times_passed += 1;
        }
    }
}

/// How many available pages admitting a sequence would take.
fn pages_needed(state: &SchedulerState, id: SequenceId) -> usize {
    // One more token than it has, since there is no point in starting what would be preempted at once.
    let tokens = state.sequences[id].tokens.len() + 1;
    let prefix = state.find_prefix(id);
    match prefix_sharing::best_leader(state, id, &prefix) {
        Some(leader) => tokens.div_ceil(PAGE_TOKENS) - leader.shared / PAGE_TOKENS,
        None => state.kv_cache.pages_needed(&prefix, tokens),
    }
}

#[derive(PartialEq, Eq)]
enum Start {
    Running,
    Following,
    Reading,
    /// The sequence is back in the waiting queue.
    NoPages,
}

/// Gives a sequence on the running list a leader to wait for, or else a prefix to read from disk, or else its pages.
fn start(state: &mut SchedulerState, id: SequenceId) -> Start {
    let prefix = state.find_prefix(id);
    if let Some(Leader { id: leader, shared }) = prefix_sharing::best_leader(state, id, &prefix) {
        if let State::Running(table) = &mut state.sequences[leader].state {
            table.add_landmark(shared);
        }
        state.sequences[id].state = State::Following { leader, shared };
        return Start::Following;
    }
    if let Some(reading) = disk_reads::plan(state, id, &prefix) {
        let job = state.sequences.job_of(id);
        let table = state.kv_cache.begin_reading(job.cache_root, job.tenant.caller, prefix);
        state.sequences[id].state = State::Reading(table, Box::new(reading));
        return Start::Reading;
    }
    run_from(state, id, prefix)
}

fn run_from(state: &mut SchedulerState, id: SequenceId, prefix: PrefixMatch) -> Start {
    let cached_tokens = prefix.resumable;
    let (sequence, job) = state.sequences.get_with_job(id).expect("only live sequences are started");
    let Some(table) =
        state.kv_cache.acquire(job.cache_root, job.tenant.caller, prefix, job.landmarks.clone())
    else {
        preempt(state, id);
        return Start::NoPages;
    };
    sequence.state = State::Running(table);
    sequence.computed = cached_tokens;
    // A prompt is counted once, however many choices and preemptions its request has.
    if job.cached_tokens.is_none() {
        job.cached_tokens = Some(cached_tokens);
        state.totals.prompt_tokens += job.request.prompt.len() as u64;
        state.totals.cached_tokens += cached_tokens as u64;
    }
    Start::Running
}
