//! The file `manifest`: which slices of which tables the store has, and up to which commit. It is
//! replaced whole, by a rename.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use kruh_types::codec;

use crate::{
    SPACES, damaged,
    files::{Directory, open_needed, read_whole},
    table::{Shared, Table, page},
    tree::{Layer, Slice, Stack},
};

const NAME: &str = "manifest";
pub(crate) const DRAFT: &str = "manifest.new";

/// The last commit, and for each space its slices from the bottom up: a table and a range of keys.
type Form = (u64, [Vec<(u64, Bytes, Bytes)>; SPACES]);

#[derive(Clone, Default)]
pub(crate) struct Manifest {
    /// Later commits are in the logs.
    pub last_commit: u64,
    pub layer: Arc<Layer>,
}

impl Manifest {
    pub fn load(shared: &Arc<Shared>) -> io::Result<Self> {
        let bytes = read_whole(&*open_needed(&*shared.directory, NAME)?, NAME)?;
        let form = page::open(bytes.into(), 0).and_then(|form| codec::decode::<Form>(&form).ok());
        let (last_commit, spaces) = form.ok_or_else(|| damaged(NAME, "fails its checksum"))?;
        let mut tables: BTreeMap<u64, Arc<Table>> = BTreeMap::new();
        let mut layer = Layer::default();
        for (stack, listed) in layer.iter_mut().zip(spaces) {
            let mut slices = Vec::new();
            for (id, start, end) in listed {
                let table = match tables.get(&id) {
                    Some(table) => table.clone(),
                    None => Table::open(shared, id)?,
                };
                tables.insert(id, table.clone());
                slices.push(Slice { table, keys: start..end });
            }
            *stack = Stack::pile(slices);
        }
        Ok(Self { last_commit, layer: layer.into() })
    }

    /// After an error, either this manifest or the last may be the one on disk.
    pub fn store(&self, directory: &dyn Directory) -> io::Result<()> {
        let listed =
            |slice: &Slice| (slice.table.id, slice.keys.start.clone(), slice.keys.end.clone());
        let form: Form = (
            self.last_commit,
            self.layer.each_ref().map(|stack| stack.slices().map(listed).collect()),
        );
        let mut bytes = Vec::from(codec::encode(&form));
        page::seal(&mut bytes, 0, 0, false);
        let draft = directory.create(DRAFT)?;
        draft.write_at(&bytes, 0)?;
        draft.sync()?;
        // The names of new tables must be on disk before a manifest that lists them.
        directory.sync()?;
        directory.rename(DRAFT, NAME)?;
        directory.sync()
    }
}
