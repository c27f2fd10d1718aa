//! The cluster of the compose file. It needs Docker on Linux, but no registry.

#[path = "../clients.rs"]
mod clients;
#[path = "../history.rs"]
mod history;
mod project;
#[path = "../support.rs"]
#[expect(dead_code, reason = "the tests with processes use the rest")]
mod support;
#[path = "../workload.rs"]
mod workload;

use std::{thread::sleep, time::Duration};

use clients::Clients;
use project::{Project, docker};
use support::{column, eventually, items};
use workload::Workload;

const NODES: usize = 5;
/// Long enough for lost nodes to be replaced, and for links to them to be given up.
const LONG_PARTITION: Duration = Duration::from_secs(15);

/// One test, since building the image takes longer than all the rest.
#[test]
fn five_containers_keep_every_key() {
    let project = Project::new();
    project.build_image();
    project.compose(&["up", "--detach", "--no-build"]).expect(0);
    project.kruh(1, &["wait", "--nodes", "5"], "").expect(0);
    are_healthy_and_confined(&project);
    outlast_a_stop_and_new_containers(&project);
    outlast_partitions_and_new_addresses(&project);
    keep_out_a_node_that_has_left(&project);
}

fn keep_out_a_node_that_has_left(project: &Project) {
    let container = project.container(5);
    project.kruh(5, &["leave"], "").expect(0);
    eventually("Docker has started it again", || {
        docker(&["logs", &container]).stderr.contains("has left its cluster").then_some(())
    });
    project.kruh(1, &["wait", "--nodes", "4"], "").expect(0);
}

fn are_healthy_and_confined(project: &Project) {
    for node in 1..=NODES {
        eventually("the container is healthy", || {
            (project.inspect(node, "{{.State.Health.Status}}") == "healthy").then_some(())
        });
        assert_eq!(project.inspect(node, "{{.Config.User}}"), "65532:65532");
        let published = project.inspect(
            node,
            "{{range .HostConfig.PortBindings}}{{range .}}{{.HostIp}} {{end}}{{end}}",
        );
        assert_eq!(published, "127.0.0.1 127.0.0.1");
    }
}

fn outlast_a_stop_and_new_containers(project: &Project) {
    let rows = items(300);
    project.kruh(2, &["import", "-", "--key", "id"], &rows).expect(0);
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let url = format!("http://127.0.0.1:{}84/v1/tables/default/keys/item00000", project.ports);
    assert_eq!(
        Some(&*agent.get(url).call().unwrap().body_mut().read_to_string().unwrap()),
        rows.lines().next()
    );

    project.compose(&["stop", "node1"]).expect(0);
    assert_eq!(project.read_all(3), rows);
    for (n, row) in rows.lines().enumerate() {
        assert_eq!(project.kruh(4, &["get", &format!("item{n:05}")], "").text(), row);
    }

    project.compose(&["down"]).expect(0);
    project.compose(&["up", "--detach", "--no-build"]).expect(0);
    project.kruh(5, &["wait", "--nodes", "5"], "").expect(0);
    assert_eq!(project.read_all(1), rows);
}

fn outlast_partitions_and_new_addresses(project: &Project) {
    let [main, island] = ["default", "island"].map(|network| format!("{}_{network}", project.name));
    docker(&["network", "create", &island]).expect(0);
    let containers: Vec<_> = (1..=NODES).map(|node| project.container(node)).collect();
    let leave = |network: &str, node: usize| {
        docker(&["network", "disconnect", network, &containers[node - 1]]).expect(0);
    };
    let enter = |network: &str, node: usize| {
        let name = format!("node{node}");
        docker(&["network", "connect", "--alias", &name, network, &containers[node - 1]]).expect(0);
    };
    let address =
        |node| project.inspect(node, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}");
    let sees = |node, count| {
        eventually(&format!("node{node} sees {count} nodes"), || {
            let status = project.kruh(node, &["status", "-o", "json"], "");
            let status = (status.code == Some(0)).then(|| status.json().remove(0))?;
            let up = column(status["nodes"].as_array()?, "up");
            (up.iter().filter(|up| *up == "true").count() == count).then_some(())
        });
    };
    let settle = || {
        (1..=NODES)
            .for_each(|node| drop(project.kruh(node, &["wait", "--nodes", "5"], "").expect(0)))
    };

    let clients =
        Clients::new((1..=NODES).map(|node| project.address(node)), Duration::from_secs(2));
    clients.check(&Workload::new(1, 12), &[0, 1, 2, 3, 4], || {
        // Docker hands out the lowest free address, so each gets the other's.
        let mut pair = [2, 3];
        pair.sort_by_key(|&node| std::cmp::Reverse(address(node)));
        let before = pair.map(address);
        pair.into_iter().for_each(|node| leave(&main, node));
        sees(1, 3);
        pair.into_iter().for_each(|node| enter(&main, node));
        assert_eq!(address(pair[0]), before[1]);
        settle();

        for node in [4, 5] {
            leave(&main, node);
            enter(&island, node);
        }
        sees(1, 3);
        sees(4, 2);
        sleep(LONG_PARTITION);
        for node in [5, 4] {
            leave(&island, node);
            enter(&main, node);
        }
        settle();
    });
    assert_eq!(project.read_all(4), items(300));
}
