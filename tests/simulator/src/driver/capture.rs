//! Stream capture and graphs. A graph keeps the arguments and addresses that it was captured with.

use std::thread::{self, ThreadId};

use super::streams::Work;
use super::{Gpu, Graph, Stream, fresh, stale};
use crate::error::{Code, Error, Result, ensure};
use crate::nccl::communicator::Communicator;

#[derive(Clone, Copy, PartialEq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

#[derive(Clone)]
enum Node {
    Work(Work),
    /// After the node at this place in the recording, if there is one.
    After(Option<usize>),
}

/// A stream that takes part in a capture.
struct Branch {
    stream: Stream,
    last: Option<usize>,
    /// For each branch, one more than the place of its last work that this one comes after.
    follows: Vec<usize>,
}

pub struct Capture {
    id: u64,
    mode: CaptureMode,
    thread: ThreadId,
    spoilt: Option<Error>,
    branches: Vec<Branch>,
    nodes: Vec<(usize, Node)>,
}

impl Capture {
    fn push(&mut self, branch: usize, node: Node) {
        self.branches[branch].last = Some(self.nodes.len());
        self.nodes.push((branch, node));
    }
}

/// Where in a capture an event was recorded.
#[derive(Clone)]
pub struct Point {
    pub stream: Stream,
    capture: u64,
    last: Option<usize>,
    follows: Vec<usize>,
}

#[derive(Clone)]
pub struct Recording {
    nodes: Vec<(usize, Node)>,
    branches: usize,
    executable: bool,
    /// The streams on which an executable graph's later branches run.
    side_streams: Vec<Stream>,
    last_launch: Option<(Stream, u64)>,
}

impl Gpu {
    /// The places of a stream's capture and of its branch.
    pub(super) fn capture_of(&self, stream: Stream) -> Option<(usize, usize)> {
        self.captures.iter().enumerate().find_map(|(index, capture)| {
            Some((index, capture.branches.iter().position(|branch| branch.stream == stream)?))
        })
    }

    /// Invalidates a stream's capture, and hands the reason back.
    pub(super) fn spoil(&mut self, stream: Stream, error: Error) -> Error {
        if let Some((index, _)) = self.capture_of(stream) {
            self.captures[index].spoilt.get_or_insert_with(|| error.clone());
        }
        error
    }

    pub(super) fn forbid_on_capturing(&mut self, stream: Stream, what: &str) -> Result {
        self.check_stream(stream)?;
        if self.capture_of(stream).is_none() {
            return Ok(());
        }
        Err(self.spoil(stream, Code::CaptureUnsupported.because(format!("{what} is illegal during capture"))))
    }

    /// Refuses what CUDA calls a potentially unsafe call, if a capture's mode forbids it to this thread.
    pub(crate) fn forbid_in_capture(&mut self, what: &str) -> Result {
        let forbids = |capture: &&Capture| match capture.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        };
        match self.captures.iter().find(forbids) {
            Some(capture) => self.forbid_on_capturing(capture.branches[0].stream, what),
            None => self.check(),
        }
    }

    pub fn begin_capture(&mut self, stream: Stream, mode: CaptureMode) -> Result {
        self.check_stream(stream)?;
        ensure!(
            stream.canonical() != Stream::LEGACY,
            CaptureUnsupported,
            "the legacy stream cannot be captured"
        );
        ensure!(self.capture_of(stream).is_none(), IllegalState, "the stream is being captured already");
        let branches = vec![Branch { stream, last: None, follows: vec![0] }];
        let thread = thread::current().id();
        self.captures.push(Capture { id: fresh(), mode, thread, spoilt: None, branches, nodes: Vec::new() });
        Ok(())
    }

    /// A `CUstreamCaptureStatus`.
    pub fn capture_status(&self, stream: Stream) -> Result<u32> {
        self.check_stream(stream)?;
        let implicit = self.implicit_peers(stream).into_iter().any(|peer| self.capture_of(peer).is_some());
        ensure!(!implicit, CaptureImplicit, "a blocking stream is being captured");
        Ok(self
            .capture_of(stream)
            .map_or(0, |(index, _)| 1 + u32::from(self.captures[index].spoilt.is_some())))
    }

    pub(super) fn capture(&mut self, stream: Stream, work: Work) -> Result {
        let (index, branch) = self.capture_of(stream).ok_or_else(|| stale("capture"))?;
        let capture = &mut self.captures[index];
        ensure!(capture.spoilt.is_none(), CaptureInvalidated, "an earlier call spoilt the capture");
        capture.push(
            branch,
            Node::Work(if let Work::Kernel(launch, _) = work { Work::Kernel(launch, true) } else { work }),
        );
        capture.branches[branch].follows[branch] = capture.nodes.len();
        Ok(())
    }

    /// Whether a stream's last work is a collective, in its capture if it has one.
    pub(super) fn follows_collective(&mut self, stream: Stream) -> bool {
        let Some((index, branch)) = self.capture_of(stream) else {
            return self.queue(stream).ends_with_collective;
        };
        let mut nodes = self.captures[index].nodes.iter();
        let last = nodes.rfind(|(on, node)| *on == branch && matches!(node, Node::Work(_)));
        matches!(last, Some((_, Node::Work(Work::Collective(_)))))
    }

    /// Whether a graph or a capture holds one of a communicator's collectives.
    pub(crate) fn has_captured(&self, communicator: &Communicator) -> bool {
        let in_graphs = self.graphs.values().flat_map(|recording| &recording.nodes);
        let in_captures = self.captures.iter().flat_map(|capture| &capture.nodes);
        in_graphs.chain(in_captures).any(|(_, node)| match node {
            Node::Work(Work::Collective(collective)) => std::ptr::eq(&*collective.communicator, communicator),
            _ => false,
        })
    }

    pub(super) fn capture_point(&self, stream: Stream) -> Option<Point> {
        let (index, branch) = self.capture_of(stream)?;
        let Branch { last, follows, .. } = &self.captures[index].branches[branch];
        Some(Point { stream, capture: self.captures[index].id, last: *last, follows: follows.clone() })
    }

    /// Makes a stream wait for a captured event, which brings it into the capture.
    pub(super) fn join_capture(&mut self, stream: Stream, point: &Point) -> Result {
        let index = self.captures.iter().position(|capture| capture.id == point.capture);
        let index = index.ok_or_else(|| {
            Code::InvalidValue.because("the event was recorded in a capture that has ended")
        })?;
        let branch = match self.capture_of(stream) {
            Some((own, branch)) if own == index => branch,
            Some(_) => {
                return Err(self.spoil(stream, Code::CaptureMerge.because("the event is of another capture")));
            }
            None if stream.canonical() == Stream::LEGACY => {
                return Err(self.spoil(
                    point.stream,
                    Code::CaptureImplicit.because("the legacy stream cannot join a capture"),
                ));
            }
            None => {
                let branches = &mut self.captures[index].branches;
                branches.push(Branch { stream, last: None, follows: Vec::new() });
                let count = branches.len();
                branches.iter_mut().for_each(|branch| branch.follows.resize(count, 0));
                count - 1
            }
        };
        let capture = &mut self.captures[index];
        capture.push(branch, Node::After(point.last));
        for (own, theirs) in capture.branches[branch].follows.iter_mut().zip(&point.follows) {
            *own = (*own).max(*theirs);
        }
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Stream) -> Result<Graph> {
        self.check_stream(stream)?;
        let place = self
            .capture_of(stream)
            .ok_or_else(|| Code::IllegalState.because("the stream is not being captured"))?;
        ensure!(place.1 == 0, CaptureUnmatched, "the capture began in another stream");
        let Capture { mode, thread, spoilt, branches, nodes, .. } = self.captures.remove(place.0);
        let same_thread = thread == thread::current().id();
        ensure!(
            same_thread || mode == CaptureMode::Relaxed,
            CaptureWrongThread,
            "the capture began in another thread"
        );
        if let Some(error) = spoilt {
            return Err(Code::CaptureInvalidated.because(error.cause));
        }
        let joined = branches
            .iter()
            .enumerate()
            .all(|(index, branch)| branches[0].follows[index] == branch.follows[index]);
        ensure!(joined, CaptureUnjoined, "a forked stream was not joined back");
        let graph = Graph(fresh());
        let recording = Recording {
            nodes,
            branches: branches.len(),
            executable: false,
            side_streams: vec![],
            last_launch: None,
        };
        self.graphs.insert(graph, recording);
        Ok(graph)
    }

    fn recording(&self, graph: Graph, executable: bool) -> Result<&Recording> {
        self.check()?;
        let recording = self.graphs.get(&graph).filter(|recording| recording.executable == executable);
        recording.ok_or_else(|| Code::InvalidValue.because(stale("graph").cause))
    }

    pub fn node_count(&self, graph: Graph) -> Result<usize> {
        Ok(self
            .recording(graph, false)?
            .nodes
            .iter()
            .filter(|(_, node)| matches!(node, Node::Work(_)))
            .count())
    }

    pub fn instantiate(&mut self, graph: Graph) -> Result<Graph> {
        let recording = self.recording(graph, false)?.clone();
        let side_streams =
            (1..recording.branches).map(|_| self.create_stream(true)).collect::<Result<_>>()?;
        let executable = Graph(fresh());
        self.graphs.insert(executable, Recording { executable: true, side_streams, ..recording });
        Ok(executable)
    }

    pub fn upload_graph(&mut self, graph: Graph, stream: Stream) -> Result {
        self.recording(graph, true)?;
        self.forbid_on_capturing(stream, "uploading a graph")
    }

    pub fn destroy_graph(&mut self, graph: Graph, executable: bool) -> Result {
        self.recording(graph, executable)?;
        self.graphs.remove(&graph);
        Ok(())
    }

    pub fn launch_graph(&mut self, graph: Graph, stream: Stream) -> Result {
        let Recording { nodes, side_streams, last_launch, .. } = self.recording(graph, true)?.clone();
        self.forbid_on_capturing(stream, "launching a graph")?;
        self.log.graph_launch(
            nodes.iter().filter(|(_, node)| matches!(node, Node::Work(Work::Kernel(..)))).count(),
        );
        if let Some((other, position)) = last_launch {
            self.submit(stream, Work::Wait(other, position))?;
        }
        self.submit(stream, Work::Boundary)?;
        let start = (stream, self.queue(stream).submitted());
        let mut ends = Vec::new();
        for (branch, node) in nodes {
            let on = if branch == 0 { stream } else { side_streams[branch - 1] };
            let work = match node {
                Node::Work(work) => work,
                Node::After(node) => {
                    let (other, position) = node.map_or(start, |node| ends[node]);
                    Work::Wait(other, position)
                }
            };
            self.submit(on, work)?;
            ends.push((on, self.queue(on).submitted()));
        }
        self.submit(stream, Work::Boundary)?;
        let end = (stream, self.queue(stream).submitted());
        self.graphs.entry(graph).and_modify(|recording| recording.last_launch = Some(end));
        Ok(())
    }
}
