//! The doctor's checks, and the list in which their results are collected.

use gptoss_engine::known_answers::Examination;
use gptoss_kernels::{Decision, Subject};
use serde::Serialize;

pub const MATCHES_DIGESTS: &str = "the kernel-ready copy matches them";

/// Each check displays as its name in the report.
#[derive(Clone, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Check {
    Settings,
    Variables,
    #[strum(serialize = "device nodes")]
    DeviceNodes,
    Daemon,
    Port,
    Driver,
    Checkpoint,
    #[strum(serialize = "vocabulary")]
    Tokenizer,
    Digests,
    Disk,
    Memory,
    #[strum(serialize = "self-test")]
    SelfTest,
    Kernels,
    /// The GPUs that a model is split over, and the link between them.
    Group,
    Bandwidth,
    #[strum(serialize = "known answers")]
    KnownAnswers,
    /// One of the tasks that a real gpt-oss should manage, under the name that the engine gives it.
    #[strum(to_string = "{name}")]
    Ability {
        name: String,
    },
}

impl Serialize for Check {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    #[strum(serialize = "FAILED")]
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub struct CheckResult {
    #[serde(rename = "name")]
    pub check: Check,
    pub verdict: Verdict,
    /// For a warning or a failure, this gives the cause and the cure.
    pub finding: String,
}

#[derive(Default)]
pub struct Checks {
    pub results: Vec<CheckResult>,
    /// The owner has said that the model need not know them, as one that is not for chat does not.
    pub excuses_wrong_answers: bool,
}

impl Checks {
    pub fn add(&mut self, check: Check, verdict: Verdict, finding: impl ToString) {
        self.results.push(CheckResult { check, verdict, finding: finding.to_string() });
    }

    /// Adds a pass or a failure according to `outcome`, and returns its value.
    pub fn record<Value>(
        &mut self,
        check: Check,
        outcome: Result<Value, impl Into<anyhow::Error>>,
        describe: impl FnOnce(&Value) -> String,
    ) -> Option<Value> {
        match outcome {
            Ok(value) => {
                self.add(check, Verdict::Ok, describe(&value));
                Some(value)
            }
            Err(error) => {
                self.add(check, Verdict::Failed, format!("{:#}", error.into()));
                None
            }
        }
    }

    pub fn has_run(&self, check: &Check) -> bool {
        self.results.iter().any(|result| result.check == *check)
    }

    /// Adds the self-test's result, all about a group of GPUs, and each warning among the decisions of a load.
    pub fn add_load_report(&mut self, decisions: &[Decision]) {
        match decisions.iter().find(|decision| decision.subject == Subject::SelfTest) {
            Some(passed) => self.add(Check::SelfTest, Verdict::Ok, &passed.reason),
            None => self.add(Check::SelfTest, Verdict::Skipped, "only a GPU's kernels have one"),
        }
        for decision in decisions {
            if decision.subject.is_about_the_group() {
                let verdict = if decision.is_warning { Verdict::Warning } else { Verdict::Ok };
                self.add(Check::Group, verdict, decision.unmarked());
            } else if decision.is_warning && decision.subject != Subject::KnownAnswers {
                // The known answers have a check of their own.
                self.add(Check::Kernels, Verdict::Warning, decision.unmarked());
            }
        }
    }

    pub fn add_examination(&mut self, outcome: anyhow::Result<Examination>) {
        let Examination { verdict, abilities } = match outcome {
            Ok(examination) => examination,
            Err(error) => return self.add(Check::KnownAnswers, Verdict::Failed, format!("{error:#}")),
        };
        let overall = if verdict.has_failed() {
            Verdict::Failed
        } else if verdict.is_whole() {
            Verdict::Ok
        } else {
            Verdict::Warning
        };
        self.add_verdict_on_answers(overall, verdict.decision().reason);
        for ability in abilities {
            let verdict = if ability.is_shown { Verdict::Ok } else { Verdict::Warning };
            self.add(Check::Ability { name: ability.name }, verdict, ability.finding);
        }
    }

    /// For answers that the model has given. An error on the way to them is never excused.
    pub fn add_verdict_on_answers(&mut self, verdict: Verdict, finding: String) {
        if verdict == Verdict::Failed && self.excuses_wrong_answers {
            let finding = format!("{finding}\nThat is no failure, since model.known_answers is off.");
            return self.add(Check::KnownAnswers, Verdict::Warning, finding);
        }
        self.add(Check::KnownAnswers, verdict, finding);
    }
}

/// The decisions that name the device, one a line.
pub fn describe_device(decisions: &[Decision]) -> String {
    let about_device = decisions.iter().filter(|decision| decision.subject.names_the_device());
    about_device.map(Decision::unmarked).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_answers_can_be_excused_but_a_device_that_fails_over_them_cannot() {
        let mut checks = Checks { excuses_wrong_answers: true, ..Checks::default() };
        checks.add_verdict_on_answers(Verdict::Failed, "they are wrong".into());
        checks.add_examination(Err(anyhow::anyhow!("the device failed")));
        assert!(checks.results.iter().map(|result| result.verdict).eq([Verdict::Warning, Verdict::Failed]));
    }
}
