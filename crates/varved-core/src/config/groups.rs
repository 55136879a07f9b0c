//! Which topics belong to which `group`.

use std::collections::BTreeMap;

use super::{Config, TableConfig, is_plain_name};
use crate::{Error, Result};

const TRANSACTION_SUFFIX: &str = ".transaction";

impl TableConfig {
    /// The connector's `topic.prefix`, unless that has a dot.
    fn prefix(&self) -> Option<&str> {
        let (first, _) = self.topic.as_ref().or(self.topic_pattern.as_ref())?.split_once('.')?;
        Some(first.trim_start_matches('^').trim_end_matches(['\\', '['])).filter(|literal| is_plain_name(literal))
    }
}

impl Config {
    pub fn members<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a TableConfig> {
        self.tables.iter().filter(move |table| table.group.as_deref() == Some(group))
    }

    /// The tables of a group commit together, so one that is paused pauses them all.
    pub fn is_paused(&self, table: &TableConfig) -> bool {
        table.paused || table.group.iter().any(|group| self.members(group).any(|member| member.paused))
    }

    pub fn transaction_topic(&self, group: &str) -> Option<String> {
        let named = self.members(group).find_map(|table| table.transaction_topic.clone());
        named.or_else(|| self.members(group).find_map(|table| Some(format!("{}{TRANSACTION_SUFFIX}", table.prefix()?))))
    }

    /// The group that reads a topic, for a table or for its transactions.
    pub fn group_reading(&self, topic: &str) -> Option<&str> {
        let mut groups = self.tables.iter().filter_map(|table| table.group.as_deref());
        groups
            .find(|group| self.transaction_topic(group).as_deref() == Some(topic))
            .or_else(|| self.table_for(topic)?.group.as_deref())
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.table_for(topic).is_some() || self.group_reading(topic).is_some()
    }

    /// The topics of this group that may carry a source table, which `collection` names as a transaction's END record
    /// does.
    ///
    /// Of `database.schema.table`, SQL Server's topics have all three parts and Oracle's the last two. A pattern can
    /// match both names, and then only the topic that exists tells.
    pub fn topics_in_group(&self, group: &str, collection: &str) -> Vec<String> {
        let transactions = self.transaction_topic(group).unwrap_or_default();
        let prefix =
            transactions.strip_suffix(TRANSACTION_SUFFIX).or_else(|| self.members(group).find_map(TableConfig::prefix));
        let Some(prefix) = prefix else { return Vec::new() };
        let without_database = collection.split_once('.').map(|(_, rest)| rest).filter(|rest| rest.contains('.'));
        let topic_of = |name: &str| {
            format!("{prefix}.{name}")
                .replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._-".contains(letter), "_")
        };
        let is_member =
            |topic: &String| self.table_for(topic).is_some_and(|table| table.group.as_deref() == Some(group));
        [collection].into_iter().chain(without_database).map(topic_of).filter(is_member).collect()
    }

    pub(super) fn check_groups(&self) -> Result<()> {
        let mut readers = BTreeMap::new();
        for (table, group) in self.tables.iter().filter_map(|table| Some((table, table.group.as_deref()?))) {
            let wrong = |why: String| Err(Error::config(format!("group {group}: {why}")));
            let Some(topic) = self.transaction_topic(group) else {
                return wrong("its topics do not show their connector's prefix; set `transaction_topic`".into());
            };
            // Once a member names the transaction topic, the prefixes of the others do not matter.
            let is_named = self.members(group).any(|table| table.transaction_topic.is_some());
            let own = if is_named {
                table.transaction_topic.clone()
            } else {
                table.prefix().map(|prefix| format!("{prefix}{TRANSACTION_SUFFIX}"))
            };
            if own.is_some_and(|own| own != topic) {
                return wrong("its tables must come from one connector".into());
            }
            if let Some(other) = readers.insert(topic.clone(), group)
                && other != group
            {
                return wrong(format!(
                    "it reads {topic}, as {other} does; make them one group, or run a second daemon"
                ));
            }
        }
        Ok(())
    }
}
