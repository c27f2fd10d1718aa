//! The `graph` command: nodes link up as a model says, and flood for one another without a TTL.

use std::collections::BTreeSet;

use anyhow::Result;
use petgraph::unionfind::UnionFind;

use super::{Model, generate, geometric::Geometric, power_law::PowerLaw, random::Random};
use crate::{
    args::number_in,
    harness::{self, Entry, Population, Question, Scenario, Wanted, Workload, World},
    net::{Item, Message, Sent},
    report::Measures,
    search::{Peer, Query, Search, Searching, flood::Flood},
};

pub const PLOTTED: &[&str] =
    &["isolated", "largest_share", "hops_mean", "state_mean", "degree_max", "messages_mean"];

pub const SYSTEMS: &[Entry<Options>] = &[
    Entry {
        name: "random",
        run: |scenario, options| options.run(scenario, 1.5, |chance| Random { chance }),
    },
    Entry {
        name: "geometric",
        run: |scenario, options| {
            options.run(scenario, 4.5, |area| Geometric { radius: area.sqrt() })
        },
    },
    Entry {
        name: "power-law",
        run: |scenario, options| {
            measure_graph(scenario, &options.power_law, Some(&options.power_law))
        },
    },
];

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
pub struct Options {
    /// random: p = c ln n / n [default: 1.5]. geometric: r² = c ln n / n [default: 4.5]. Several make a sweep
    #[arg(short, long, value_name = "C", num_args = 1.., value_delimiter = ',', value_parser = number_in(0.0, 100.0))]
    pub c: Vec<f64>,

    #[command(flatten)]
    pub power_law: PowerLaw,
}

impl Options {
    /// The options of each run: one for each value of c, if that matters to the model.
    pub fn sweep(&self, system: &str) -> Vec<Self> {
        if self.c.is_empty() || system == "power-law" {
            return vec![self.clone()];
        }
        self.c.iter().map(|&c| Self { c: vec![c], ..self.clone() }).collect()
    }

    fn run<M: Model>(
        &self,
        scenario: &Scenario,
        usual_c: f64,
        model: fn(f64) -> M,
    ) -> Result<Measures> {
        let c = self.c.first().copied().unwrap_or(usual_c);
        let nodes = scenario.nodes as f64;
        let mut measures = measure_graph(scenario, &model(c * nodes.ln() / nodes), None)?;
        measures.add_first("c", c);
        Ok(measures)
    }
}

fn measure_graph(
    scenario: &Scenario,
    model: &dyn Model,
    law: Option<&PowerLaw>,
) -> Result<Measures> {
    // Each node shares one file, which is its own number.
    let files = (0..scenario.arrivals() as Item).map(|number| vec![number]).collect();
    let population = Population { links: generate(model, scenario)?, files };
    let system = Searching { strategy: Flood::with_ttl(u32::MAX) };
    harness::run(scenario, population, system, Pairs { law, asked: 0 })
}

/// A workload in which one random node searches for another.
struct Pairs<'a> {
    law: Option<&'a PowerLaw>,
    asked: u64,
}

impl Workload<Searching<Flood>> for Pairs<'_> {
    type Query = Query;
    const WANTED: Wanted = Wanted::Any;

    async fn prepare(&mut self, _: &World<Searching<Flood>>) -> Result<()> {
        Ok(())
    }

    fn draw(&mut self, world: &World<Searching<Flood>>) -> Option<Question<Query>> {
        let asker = world.anyone();
        let target = world.anyone() as Item;
        self.asked += 1;
        let query = Query { number: self.asked, file: target };
        let truth = BTreeSet::from([target]);
        (asker as Item != target).then_some(Question { asker, query, truth })
    }

    async fn ask(system: &Searching<Flood>, message: Message<Peer<()>>, query: &Query) -> Sent {
        system.strategy.search(message, *query).await
    }

    fn describe(_: &Searching<Flood>, query: &Query) -> String {
        format!("node {}", query.file)
    }

    fn measure(&self, world: &World<Searching<Flood>>, measures: &mut Measures) {
        let members = world.members();
        let (degrees, mut roots): (Vec<_>, Vec<_>) = world.inspect(|hosts| {
            let live =
                |at: usize| hosts[at].node.neighbours.iter().filter(|&&other| hosts[other].is_up);
            let mut components = UnionFind::new(hosts.len());
            for &at in members.iter() {
                for &other in live(at) {
                    components.union(at, other);
                }
            }
            members.iter().map(|&at| (live(at).count(), components.find_mut(at))).unzip()
        });
        roots.sort_unstable();
        let sizes: Vec<_> = roots.chunk_by(usize::eq).map(<[_]>::len).collect();
        measures.keep_only(&[
            "found",
            "hops_mean",
            "hops_p99",
            "messages_mean",
            "state_mean",
            "join_messages",
            "leave_messages",
        ]);
        measures.add("isolated", degrees.iter().filter(|&&degree| degree == 0).count() as f64);
        measures.add("components", sizes.len() as f64);
        let largest_share =
            sizes.iter().max().map_or(0.0, |&size| size as f64 / members.len() as f64);
        measures.add("largest_share", largest_share);
        measures.add("degree_max", degrees.iter().max().map_or(0.0, |&degree| degree as f64));
        if let Some(beta) = self.law.and_then(|law| law.fit(&degrees)) {
            measures.add("beta_fitted", beta);
        }
    }
}
