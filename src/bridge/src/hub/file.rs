//! Brings one file into the cache: under huggingface_hub's lock, from where the last try stopped, and checked.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread::sleep;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use reqwest::{StatusCode, Url};

use super::http::{Attempt, Failure, POLL, Session, header};
use super::{Hub, HubDownload};
use crate::Result;

/// The hub's network refuses to send more than 50 GB in one response.
const MAX_RANGE_BYTES: u64 = 1 << 30;
const BUFFER_BYTES: usize = 1 << 20;

impl HubDownload {
    fn report(&self, done_bytes: u64) -> Result<u64> {
        if (self.go_on)(self.context, done_bytes) { Ok(done_bytes) } else { Err("called off".into()) }
    }

    fn report_partial(&self) -> Result<u64> {
        self.report(fs::metadata(self.partial.path()).map_or(0, |partial| partial.len().min(self.size)))
    }

    fn is_at(&self, path: &Path) -> io::Result<bool> {
        let right_size = fs::metadata(path).is_ok_and(|file| file.len() == self.size);
        Ok(right_size && (self.hash.items().is_empty() || has_hash(path, self.hash.items())?))
    }
}

pub fn fetch(hub: &Hub, url: &Url, download: &HubDownload) -> Result<()> {
    let (partial, destination) = (download.partial.path(), download.destination.path());
    let _lock = lock(hub, download)?;
    if download.is_at(destination)? {
        return Ok(());
    }
    remove(destination)?;

    let session = Session::new(hub)?;
    let attempt = || {
        let mut file = File::options().write(true).create(true).truncate(false).open(partial)?;
        let mut held = file.seek(SeekFrom::End(0))?;
        while held < download.size && extend(&session, url, download, &mut file)? {
            held = file.stream_position()?;
        }
        file.sync_all()?;
        if download.is_at(partial)? && fs::rename(partial, destination).is_ok() {
            return Ok(());
        }
        // Some cluster file systems grant a lock to all who ask, so another process may have finished the same file.
        if download.is_at(destination)? {
            return Ok(());
        }
        remove(partial)?;
        Err(Failure::doubtful("what came does not have the size and hash that the hub lists"))
    };
    session.retry(download.name.text()?, attempt, || download.report_partial())
}

/// Writes one response into `file`, and says whether it was only a range.
fn extend(session: &Session, url: &Url, download: &HubDownload, file: &mut File) -> Attempt<bool> {
    let start = file.stream_position()?;
    let end = download.size.min(start + MAX_RANGE_BYTES);
    let range = (end - start < download.size).then(|| format!("bytes={start}-{}", end - 1));
    let mut response = session.get(url, range.as_deref())?;

    let ranged = response.status() == StatusCode::PARTIAL_CONTENT;
    let plausible = if ranged {
        header(&response, "content-range").is_some_and(|sent| sent.starts_with(&format!("bytes {start}-")))
    } else {
        response.content_length().is_none_or(|length| length == download.size)
    };
    if !plausible {
        return Err(Failure::doubtful("what came does not have the size that the hub lists"));
    }

    // A server may ignore the range. One byte too many is enough to fail the check.
    let mut position = file.seek(SeekFrom::Start(if ranged { start } else { 0 }))?;
    let mut buffer = vec![0; BUFFER_BYTES];
    while position <= download.size {
        let count = response.read(&mut buffer).map_err(|error| Failure::passing(&error))?;
        if count == 0 {
            break;
        }
        file.write_all(&buffer[..count])?;
        position += count as u64;
        download.report(position.min(download.size))?;
    }
    Ok(ranged && position > start)
}

/// Waits for as long as another process holds the lock, which ends with that process at the latest.
fn lock(hub: &Hub, download: &HubDownload) -> Result<File> {
    let path = download.lock.path();
    // Users who share a cache must be able to wait on each other's locks.
    let file = File::options().append(true).create(true).open(path).or_else(|error| File::open(path).or(Err(error)))?;
    file.set_permissions(Permissions::from_mode(0o664)).ok();
    let held_elsewhere = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if held_elsewhere() {
        hub.warn(&format!("waiting for another download of {}", download.name.text()?));
        while held_elsewhere() {
            download.report_partial()?;
            sleep(POLL);
        }
    }
    Ok(file)
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub fn has_hash(path: &Path, hash: &[u8]) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let from_git = hash.len() == 2 * SHA1_FOR_LEGACY_USE_ONLY.output_len();
    let mut digest = Context::new(if from_git { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
    if from_git {
        digest.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
    }
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    let found: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(found.as_bytes() == hash)
}
