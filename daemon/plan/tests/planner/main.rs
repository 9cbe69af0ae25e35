//! The planner through its public interface. An independent checker verifies every plan.

mod checker;
mod exhaustive;
mod input;
mod placement;
mod plans;
mod planted;
mod stencil;
mod targets;

use unisono_plan::{Error, Plan, Problem, Settings, Traffic};

fn problem(flows: &str, capacity: f64) -> Problem {
    Problem::new(Traffic::read(flows).unwrap(), capacity)
}

fn checked_plan(problem: &Problem, effort: f64) -> Result<Plan, Error> {
    let plan = unisono_plan::plan(problem, &Settings { effort, ..Settings::default() }, |_| {})?;
    checker::verified_cost(problem, &plan);
    Ok(plan)
}
