//! The processes of one cluster. They end, and their data goes, when it is dropped.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use procfs::process::{Process, Status};
use tempfile::TempDir;
use walkdir::WalkDir;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Servers {
    children: Vec<(Command, Child)>,
    folder: TempDir,
}

impl Servers {
    pub fn new() -> Result<Self> {
        Ok(Self { children: Vec::new(), folder: TempDir::with_prefix("kruh-bench-")? })
    }

    /// Where the next server may keep its data.
    pub fn next_data_dir(&self) -> PathBuf {
        self.folder.path().join(self.children.len().to_string())
    }

    pub fn start(&mut self, mut command: Command) -> Result<()> {
        let log = File::create(self.next_data_dir().with_extension("log"))?;
        // The servers' settings must not come from the environment.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        let started = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn();
        let child = started.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        self.children.push((command, child));
        Ok(())
    }

    pub fn kill(&mut self, server: usize) -> Result<()> {
        let (_, child) = &mut self.children[server];
        child.kill()?;
        Ok(child.wait().map(drop)?)
    }

    pub fn start_again(&mut self, server: usize) -> Result<()> {
        let (command, child) = &mut self.children[server];
        *child = command.spawn()?;
        Ok(())
    }

    /// Tries until `attempt` succeeds, or a server has ended.
    pub async fn until<T>(&mut self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            match attempt().await {
                Ok(ready) => return Ok(ready),
                Err(error) if started.elapsed() > START_TIMEOUT => return Err(error),
                Err(_) => tokio::time::sleep(POLL_INTERVAL).await,
            }
            for (at, (command, child)) in self.children.iter_mut().enumerate() {
                if let Some(status) = child.try_wait()? {
                    let log = fs::read_to_string(self.folder.path().join(format!("{at}.log")))?;
                    bail!("{:?} ended with {status}:\n{log}", command.get_program());
                }
            }
        }
    }

    /// The resident memory of the largest server.
    pub fn memory_mib(&self) -> Result<f64> {
        self.max_mib(|status| status.vmrss)
    }

    /// The same without mapped files.
    pub fn heap_mib(&self) -> Result<f64> {
        self.max_mib(|status| status.rssanon)
    }

    /// The most that any server has ever had resident.
    pub fn peak_memory_mib(&self) -> Result<f64> {
        self.max_mib(|status| status.vmhwm)
    }

    fn max_mib(&self, kib: fn(Status) -> Option<u64>) -> Result<f64> {
        let kib =
            self.read(|process| Ok(kib(process.status()?).context("no such figure")? as f64))?;
        Ok(kib.into_iter().fold(0.0, f64::max) / 1024.0)
    }

    /// For each server.
    pub fn cpu_seconds(&self) -> Result<Vec<f64>> {
        self.read(|process| {
            let stat = process.stat()?;
            Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
        })
    }

    /// For each server, the CPU time of each of its threads in ticks, by the thread's id.
    pub fn thread_ticks(&self) -> Result<Vec<BTreeMap<i32, u64>>> {
        self.read(|process| {
            // A pool's thread may end meanwhile.
            let stats = process.tasks()?.flatten().filter_map(|thread| thread.stat().ok());
            Ok(stats.map(|stat| (stat.pid, stat.utime + stat.stime)).collect())
        })
    }

    /// What all servers have read from files, also through the system's cache.
    pub fn bytes_read(&self) -> Result<f64> {
        Ok(self.read(|process| Ok(process.io()?.rchar as f64))?.into_iter().sum())
    }

    /// The part of that which the system's cache lacked.
    pub fn bytes_from_disk(&self) -> Result<f64> {
        Ok(self.read(|process| Ok(process.io()?.read_bytes as f64))?.into_iter().sum())
    }

    /// Reads all their files, so that the system's cache has them.
    pub fn warm_files(&self) -> Result<()> {
        for entry in WalkDir::new(self.folder.path()).into_iter().flatten() {
            // The store may have merged it away since.
            if let (true, Ok(mut file)) = (entry.file_type().is_file(), File::open(entry.path())) {
                io::copy(&mut file, &mut io::sink())?;
            }
        }
        Ok(())
    }

    fn read<T>(&self, figure: impl Fn(Process) -> Result<T>) -> Result<Vec<T>> {
        self.children.iter().map(|(_, child)| figure(Process::new(child.id() as i32)?)).collect()
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        (0..self.children.len()).for_each(|server| drop(self.kill(server)));
    }
}

/// Ports of the loopback address that are free now, all different.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0"));
    let mut ports = [0; N];
    for (port, listener) in ports.iter_mut().zip(listeners) {
        *port = listener?.local_addr()?.port();
    }
    Ok(ports)
}
