//! What an adoption tells its user that it changes and keeps.

use varved_core::config::{BucketIndex, Settings};

use super::Adopted;
use super::definition::Definition;
use super::source::Source;

impl Source {
    pub fn report(&self, rows: u64) -> Adopted {
        let Definition { settings, schema, retyped, .. } = &*self.definition;
        let Settings { topic, partition_by, ordering_fields, .. } = settings;
        let groups = self.slices.len();
        let logs: usize = self.slices.iter().map(|slice| slice.logs.len()).sum();
        let labelled = if schema.labels_key { format!(", spelled `{}:…`", schema.key[0]) } else { String::new() };
        let mut changes = vec![
            format!(
                "write the {rows} row(s) of {groups} file group(s) and {logs} log(s) anew, in key order, with their commit times"
            ),
            "keep Hudi's files until a clean has passed them (`retain`)".into(),
            "add the column `_varved_position`, and let every column be null".into(),
            format!("keep the key ({}){labelled}", schema.key.join(", ")),
        ];
        changes.extend(self.timeline.version.consequence().map(String::from));
        if !partition_by.is_empty()
            && let Some(slice) = self.slices.first()
        {
            changes.push(format!(
                "keep the partitioning by {}, with folders like {}",
                partition_by.join(", "),
                slice.partition
            ));
        }
        changes.extend(retyped.iter().map(|change| format!("change the type of {change}")));
        if let Some(class) = self.assumed_payload {
            changes.push(format!(
                "take the writer's payload class to be {class}, since the table stores none; `--hoodie-conf \
                 hoodie.compaction.payload.class=…` names another"
            ));
        }
        if settings.has_ordering() {
            let names = ordering_fields.join("`, then `");
            changes
                .push(format!("let the greatest `{names}` win as rows are written, and declare commit-time ordering"));
        }
        if let names @ [_, ..] = settings.envelope_columns() {
            changes.push(format!(
                "follow the source's log, and go on filling `{}` from Debezium's envelope",
                names.join("`, `")
            ));
        }
        changes.extend(settings.bucket_index().map(of_bucket_index));
        if self.has_metadata_table() {
            changes.push("delete the metadata table".into());
        }
        changes.push(match &self.checkpoint {
            Some(checkpoint) if !topic.is_empty() => format!("go on from Streamer's checkpoint, {checkpoint}"),
            Some(checkpoint) => {
                format!("read a topic from its start, since the checkpoint {checkpoint} is not Kafka's")
            }
            None => "read a topic from its start, since there is no checkpoint; `varved seek` sets offsets".into(),
        });
        Adopted { instant: None, rows, topic: Some(topic.clone()).filter(|topic| !topic.is_empty()), changes }
    }
}

fn of_bucket_index(index: &BucketIndex) -> String {
    let on_return = match index.buckets {
        Some(buckets) => format!("`hand-back` puts the rows into their {buckets} bucket(s) again"),
        None => "`hand-back` cannot put the rows into buckets again, unless `--hoodie-conf` gives \
                 hoodie.bucket.index.num.buckets and hoodie.bucket.index.hash.field of a simple index now"
            .into(),
    };
    format!("replace the bucket index with varved's own, so no reader may set hoodie.index.type=BUCKET; {on_return}")
}
