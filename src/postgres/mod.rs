//! The PostgreSQL that `up` runs for itself, in the data folder.

mod programs;

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::DirBuilderExt},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::{Pid, User, geteuid},
};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;
use tunery_protocol::secret::Secret;
use tunery_worker::cache::Cache;

pub use self::programs::Source;
use crate::folders;

const URL_FILE: &str = "postgres.url";
const LOG_FILE: &str = "postgres.log";
const POLL: Duration = Duration::from_millis(20);
/// Long enough for the server of a killed `up` to finish stopping.
const RETRY_FOR: Duration = Duration::from_secs(15);

pub struct Postgres {
    pub url: Secret,
    server: Child,
    data_dir: PathBuf,
}

/// The address of the database of an `up` that is running on this folder.
pub fn url_of_running(data_dir: &Path) -> Option<Secret> {
    fs::read_to_string(data_dir.join(URL_FILE)).ok().map(Secret::from)
}

pub fn exists_in(data_dir: &Path) -> bool {
    data_dir.join("postgres/data").is_dir()
}

impl Postgres {
    /// Must be polled by the main thread: the server is told to stop when the thread that started it ends.
    pub async fn start(
        data_dir: &Path,
        source: Source,
        cache: &Cache,
        stop: &CancellationToken,
    ) -> anyhow::Result<Self> {
        let home = Home::open(data_dir.join("postgres"))?;
        let version = fs::read_to_string(home.path.join("data/PG_VERSION"))
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let bin = stop
            .run_until_cancelled(programs::find(source, version, cache))
            .await
            .context("interrupted")??;
        let password = folders::lasting_secret(&data_dir.join("postgres.password"))?;
        if version.is_none() {
            home.initialise(&bin, &password).await?;
        }

        let started = Instant::now();
        loop {
            // Another process may take the port before the server does; then this loop goes round again.
            let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            let log = File::options().create(true).append(true).open(data_dir.join(LOG_FILE))?;
            let mut command = home.command(&bin.join("postgres"));
            command.arg("-D").arg(home.inside("data")).args(["-p", &port.to_string()]);
            command.args(["-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories="]);
            let server =
                command.stdout(log.try_clone()?).stderr(log).spawn().context("cannot start PostgreSQL")?;
            let url =
                format!("postgres://tunery:{}@127.0.0.1:{port}/postgres?sslmode=disable", password.expose());
            let mut postgres = Self { url: url.into(), server, data_dir: data_dir.to_owned() };
            if postgres.comes_up(&home).await? {
                folders::write_private(&data_dir.join(URL_FILE), postgres.url.expose())?;
                return Ok(postgres);
            }
            if started.elapsed() > RETRY_FOR || stop.is_cancelled() {
                return Err(postgres.failure().await);
            }
            tokio::time::sleep(POLL * 5).await;
        }
    }

    /// The first line of the server's pid file is its id, and the last is its state.
    async fn comes_up(&mut self, home: &Home) -> anyhow::Result<bool> {
        let pid = self.server.id().map(|pid| pid.to_string());
        while self.server.try_wait()?.is_none() {
            let status = fs::read_to_string(home.path.join("data/postmaster.pid")).unwrap_or_default();
            if status.lines().next() == pid.as_deref() && status.trim_end().ends_with("ready") {
                return Ok(true);
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(false)
    }

    /// Returns when the server has ended.
    pub async fn failure(&mut self) -> anyhow::Error {
        _ = self.server.wait().await;
        let path = self.data_dir.join(LOG_FILE);
        let log = fs::read_to_string(&path).unwrap_or_default();
        let last: Vec<_> = log.lines().rev().take(4).collect();
        anyhow!(
            "PostgreSQL stopped. {} ends:\n{}",
            path.display(),
            last.into_iter().rev().collect::<Vec<_>>().join("\n")
        )
    }

    pub async fn stop(&mut self) -> anyhow::Result<()> {
        if let Some(pid) = self.server.id() {
            // PostgreSQL's fast shutdown.
            kill(Pid::from_raw(pid as i32), Signal::SIGINT)?;
            self.server.wait().await?;
        }
        Ok(fs::remove_file(self.data_dir.join(URL_FILE))?)
    }
}

/// PostgreSQL refuses to run as root, so root hands its folder to an unprivileged account.
fn owner() -> Option<User> {
    let named = |name| User::from_name(name).ok().flatten();
    geteuid().is_root().then(|| named("tunery").or_else(|| named("nobody")))?
}

fn as_owner(command: &mut Command) -> &mut Command {
    if let Some(owner) = owner() {
        command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
    }
    command.env_clear().current_dir("/").stdin(Stdio::null())
}

/// The folder that PostgreSQL owns.
struct Home {
    path: PathBuf,
    handle: File,
}

impl Home {
    fn open(path: PathBuf) -> anyhow::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let home = Self { handle: File::open(&path)?, path };
        home.hand_over("")?;
        Ok(home)
    }

    fn hand_over(&self, name: &str) -> std::io::Result<()> {
        let owner = owner();
        let ids = owner.map(|owner| (owner.uid.as_raw(), owner.gid.as_raw())).unzip();
        std::os::unix::fs::lchown(self.path.join(name), ids.0, ids.1)
    }

    /// The unprivileged account cannot pass through root's private folders on the way here, and opening
    /// those would expose the rest of the data. So it inherits this one folder as an open descriptor.
    fn inside(&self, name: &str) -> PathBuf {
        let through_descriptor = PathBuf::from(format!("/proc/self/fd/{}", self.handle.as_raw_fd()));
        if owner().is_some() { &through_descriptor } else { &self.path }.join(name)
    }

    #[expect(unsafe_code, reason = "only `pre_exec` can set what a child inherits")]
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // Its own process group keeps a Ctrl-C from stopping it before the workers have reported.
        as_owner(&mut command).process_group(0);
        let folder = self.handle.as_raw_fd();
        // SAFETY: the closure makes two system calls and allocates nothing, and `self` keeps the descriptor open.
        unsafe {
            command.pre_exec(move || {
                fcntl(std::os::fd::BorrowedFd::borrow_raw(folder), FcntlArg::F_SETFD(FdFlag::empty()))?;
                Ok(prctl::set_pdeathsig(Signal::SIGINT)?)
            });
        }
        command
    }

    /// Made under another name, so that an interrupted first start leaves no half of a database.
    async fn initialise(&self, bin: &Path, password: &Secret) -> anyhow::Result<()> {
        _ = fs::remove_dir_all(self.path.join("new"));
        folders::write_private(&self.path.join("password"), password.expose())?;
        self.hand_over("password")?;
        let mut initdb = self.command(&bin.join("initdb"));
        initdb.arg("-D").arg(self.inside("new")).arg("--pwfile").arg(self.inside("password"));
        let output =
            initdb.args(["-U", "tunery", "-A", "scram-sha-256", "-E", "UTF8", "--locale=C"]).output().await?;
        fs::remove_file(self.path.join("password"))?;
        ensure!(output.status.success(), "initdb failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(fs::rename(self.path.join("new"), self.path.join("data"))?)
    }
}
